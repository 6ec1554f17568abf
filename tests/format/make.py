"""Make the queues that test_version_1.py opens: python tests/format/make.py NEW_DIRECTORY

It made version-1/ once. That is never made again, since it stands for the queues that users have.
The clock is stopped in the past and all that is pending lies centuries ahead, so no date matters.
"""

import os
import shutil
import signal
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import stowq
from stowq import Item

THEN = datetime(2020, 1, 1, tzinfo=UTC)
FAR = datetime(2900, 1, 1, tzinfo=UTC)
CENTURIES = timedelta(days=900 * 365)


class Reversed:
    name = "reversed"

    def encode(self, value):
        return value[::-1].encode()

    def decode(self, data):
        return data.decode()[::-1]


def at(queue, seconds):
    queue._inner.set_clock(THEN.timestamp() + seconds)


def killed(work, *args):
    """Run `work` in a process that ends by SIGKILL, with all that it returns still open."""
    if (child := os.fork()) == 0:
        _still_open = work(*args)
        os.kill(os.getpid(), signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL


def first_life(path):
    """Sections that pruning deletes and compacts, and a ledger that is sealed with notes in it."""
    queue = stowq.Queue(
        path, groups=["main", "gone"], section_bytes="8KiB", dedup_window=CENTURIES, max_dead=10
    )
    at(queue, 0)
    queue.enqueue("pruned", dedup_id="pruned-id")
    queue.enqueue_many([b"filler" * 20] * 80)
    with queue.reader("gone") as reader:
        reader.recv().ack()
    queue.remove_group("gone")
    at(queue, 1)
    queue.enqueue_many(
        [
            Item("far", delay=FAR, key="late"),
            *[b"filler" * 20] * 40,
            "dead",
            "broken",
            *[b"filler" * 20] * 40,
            Item("blocker", key="blocked"),
            Item("blocked", key="blocked"),
            "retrying",
        ]
    )
    reader = queue.reader("main", on_dead="hold_key")
    while message := reader.try_recv():
        if message.value in ("dead", "broken", "blocker"):
            message.reject(f"{message.value} was rejected")
        elif message.value == "retrying":
            message.nack(ValueError("not yet"), delay=FAR)
        else:
            message.ack()
    [broken] = [each for each in queue.dead_letters("main") if each.value == "broken"]
    queue.replace_dead(broken.position, "mended", group="main")
    mended = reader.recv()
    queue.enqueue_many(["run 1", "run 2", "churned", "cancelled"])
    run = reader.recv_many(2)
    queue._inner.forgive(queue._inner.seat, "main")

    # Enough events for a new section, whose snapshot has all of the above.
    queue.cancel(queue.enqueue("cancelled ahead"), group="main")
    queue.enqueue("waiting")
    message, before = reader.recv(), set(path.glob("ledger*"))
    while set(path.glob("ledger*")) <= before:
        message.release()
        message = reader.recv()
    message.ack()
    queue.cancel(message.position + 1, group="main")
    queue.sync()
    return queue, reader, mended, run


def second_life(path):
    """Every codec and flag, after the gap that an unclean stop leaves, and one damaged frame."""
    queue = stowq.Queue(path)
    at(queue, 10)
    queue.reader("main").close()
    queue.add_group("side", start="latest")
    queue.configure(compression=3, keep=CENTURIES)
    queue.enqueue_many([b"bytes", {"msgpack": [1, None]}, b"zstd" * 20_000, b"next frame"])
    queue.configure(compression=None)
    as_json, custom = stowq.Queue(path, codec="json"), stowq.Queue(path, codec=Reversed())
    as_json.enqueue({"json": True})
    custom.enqueue("custom")
    at(queue, 5)
    queue.enqueue("everything", key="ключ", headers={"a": "b", "é": ""}, delay=2, dedup_id="id")
    at(queue, 20)
    queue.enqueue("k1", key="k")
    queue.enqueue("k2", key="k")
    queue.enqueue(b"to be damaged")
    queue.enqueue("last")
    queue.sync()
    [newest] = [file for file in path.glob("items-*") if b"to be damaged" in file.read_bytes()]
    with open(newest, "r+b") as file:
        file.seek(file.read().index(b"to be damaged"))
        file.write(b"TO")
    return queue, as_json, custom


def third_life(path):
    """The rest of the events, in ledgers that no snapshot has summed up."""
    queue = stowq.Queue(path, codec=Reversed())
    at(queue, 30)
    side = queue.reader("side", retry=stowq.Retry(delay=0))
    queue._inner.drop_before(next(queue.replay(THEN + timedelta(seconds=10))).position + 1, "side")
    start = side.recv()
    start.nack("once")
    side.recv().reject("revived")
    queue.retry_dead(group="side")
    queue.seek(start.position, group="side")
    held = []
    while True:
        try:
            batch = side.recv_many(100, timeout=0)
        except stowq.Corrupt:
            continue
        if not batch:
            break
        held += batch
    for message in held:
        if message.value == "k1":
            message.extend(CENTURIES / 10)
        elif message.value == b"next frame":
            message.release(delay=FAR)
        elif message.value == "last":
            message.reject("mend me")
            queue.replace_dead(message.position, "last, mended", group="side")
        elif message.value != "k2":
            message.ack()
    queue._inner.forgive(12345, "side")
    queue.add_group("paused", start=held[-3].position)
    with queue.reader("paused") as reader:
        dropped = reader.recv().position
    queue._inner.drop_before(dropped + 1, "paused")
    queue.pause("paused")
    queue._inner.add_private_group("ephemeral", "latest")
    queue.sync()
    return queue, side, held


def tear(path):
    with open(max(path.glob("items-*")), "ab") as file:
        file.write(b"half a frame")


def standby(path):
    """A limit drops messages while there is no group."""
    limits = {"max_items": 3, "max_bytes": "1MB", "max_age": CENTURIES, "max_item_bytes": 999}
    others = {"items_per_section": 2, "keep": CENTURIES}
    with stowq.Queue(path, overflow="drop_oldest", **limits, **others) as queue:
        queue.configure(_keep_items=1, _retry_room=1)
        at(queue, 0)
        for number in range(6):
            queue.enqueue(number)
        queue.sync()


def die_holding(path):
    """Three lives of this leave one suspect held alone under a lease, and another waiting."""
    queue = stowq.Queue(path)
    at(queue, 0)
    if not queue.stats().enqueued:
        queue.enqueue_many(["poison", "innocent"])
    batch = queue.reader(lease=CENTURIES / 10, retry=stowq.Retry(attempts=3)).recv_many(2)
    queue.sync()
    return queue, batch


if __name__ == "__main__":
    root = Path(sys.argv[1])
    root.mkdir()
    for life in (first_life, second_life, third_life):
        killed(life, root / "whole")
    tear(root / "whole")
    standby(root / "standby")
    killed(die_holding, root / "deaths")
    tear(root / "deaths")
    for _ in range(2):
        killed(die_holding, root / "deaths")
    # These are no part of the format.
    for name in ("control", "lock", "reserve"):
        for file in root.glob(f"*/{name}"):
            shutil.rmtree(file) if file.is_dir() else file.unlink()
