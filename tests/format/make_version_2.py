"""Make the queues that test_version_2.py opens: python tests/format/make_version_2.py NEW_DIRECTORY

It made version-2/ once, and as with make.py that is never made again.
"""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from make import CENTURIES, FAR, at, killed

import stowq
from stowq import Item
from stowq._queue.codec import TOMBSTONE

PADDING = b"padding" * 200


def wait_for_the_index(path):
    while not list(path.glob("index-*")):
        time.sleep(0.1)


def backlog(path):
    """Every new field, in a backlog that is long enough to be indexed."""
    queue = stowq.Queue(path, groups=["main", "fresh"], section_bytes="1KiB")
    at(queue, 0)
    queue.enqueue_many(
        [
            Item(PADDING, priority=-100),
            *[Item(f"a{n}", tenant="a") for n in range(5)],
            *[Item(f"b{n}", tenant="b") for n in range(3)],
            Item("once", tenant="жилец", expires=FAR),
            Item("late", priority=1, expires=5),
            Item("first", key="k", priority=-1),
            Item("urgent", key="k", priority=9),
            Item("far", priority=5, delay=FAR),
        ]
    )
    wait_for_the_index(path)
    queue.sync()
    return queue


def stop_uncleanly(path, number):
    """Each leaves a gap, and four put what is ahead into a second bitmap."""
    queue = stowq.Queue(path)
    at(queue, 1)
    queue.enqueue(f"stop {number}", priority=100, tenant=f"stop {number}")
    return queue


def serve(path):
    """A snapshot with limits, counts, starts and tickets, and then the events that follow one."""
    queue = stowq.Queue(path)
    at(queue, 10)
    queue.limit_tenants(rate="4/36500d", concurrency=2, group="main")
    reader = queue.reader("main")
    reader.recv_many(4).ack()
    a0, b0 = reader.recv(), reader.recv()
    a0.ack()
    before = set(path.glob("ledger*"))
    while set(path.glob("ledger*")) <= before:
        b0.extend(CENTURIES / 10)
    reader.recv_many(2).ack()
    queue.enqueue("later", priority=1, expires=0)
    queue.enqueue("dead", priority=1, key="d", tenant="d")
    reader.recv().reject("dead was rejected")
    queue.sync()
    return queue, reader, b0


def gaps(path):
    """Damage in a compacted section, which a late group has come to."""
    with stowq.Queue(path, items_per_section=100) as queue:
        at(queue, 0)
        queue.enqueue_many(["lost", *[b"filler" * 200] * 98, "kept"])
        queue.enqueue("last")
        for message in queue.reader().recv_many(100):
            message.ack() if isinstance(message.value, bytes) else message.reject()
        queue.sync()
        queue.add_group("late")
    with open(min(path.glob("items-*")), "r+b") as file:
        file.seek(32)
        file.write(b"harm")
    with stowq.Queue(path) as queue, suppress(stowq.Corrupt):
        at(queue, 1)
        queue.reader("late").recv()


def jobs(path):
    """The new options, and an index by kind."""
    with stowq.Queue(path, section_bytes="1KiB") as queue:
        at(queue, 0)
        queue.configure(_kinds=1)
        queue.enqueue_many(
            [
                PADDING,
                Item("late", headers={"task": "mail"}, expires=5),
                Item("resize", headers={"task": "resize"}),
                Item("mail", headers={"task": "mail"}, priority=1),
            ]
        )
        wait_for_the_index(path)
        queue.configure(_floor=1)
        queue.add_group("default")
        queue.complete()


class Tombstones:
    name = TOMBSTONE

    def encode(self, value):
        return b""

    def decode(self, body):
        return None


def publish(queue, offset, item):
    prepared = queue._inner.prepare_many([item], True)
    prepared.set_causes(7, "orders", offset, [0])
    return queue._inner.store(prepared, None)[0]


def partition(path):
    """A compacted queue that has grown, with causes, a tombstone, an epoch and a loan."""
    with stowq.Queue(path, groups=["main", "lent"], section_bytes="1KiB") as queue:
        at(queue, 0)
        queue.configure(_compact=1)
        # So many that the journal of causes starts again when they are forgotten.
        for offset in range(60):
            publish(queue, offset, Item(PADDING, key="replaced"))
        queue.sync()
        queue._inner.forget_causes([(7, offset) for offset in range(58)])
        queue._inner.forget_causes([(7, 58)])
        queue.enqueue("newest", key="replaced")
        queue.enqueue(PADDING, key="deleted")
        with stowq.Queue(path, codec=Tombstones()) as deleting:
            deleting.enqueue(None, key="deleted")
        queue._inner.fence(3)
        for group in ("main", "lent"):
            queue.reader(group).recv_many(99).ack()
        queue.sync()
        publish(queue, 60, Item("effect", key="both", dedup_id="id"))
        queue.enqueue("plain", key="plain")
        queue._inner.epoch("main", 0)
        queue._inner.reader("lent", retry=stowq.Retry(), lease=CENTURIES / 10, lends=True).recv(0)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    root.mkdir()
    killed(backlog, root / "lanes")
    for number in range(4):
        killed(stop_uncleanly, root / "lanes", number)
    killed(serve, root / "lanes")
    gaps(root / "gaps")
    jobs(root / "jobs")
    partition(root / "partition")
    # These are no part of the format.
    for name in ("control", "lock", "reserve"):
        for file in root.glob(f"*/{name}"):
            shutil.rmtree(file) if file.is_dir() else file.unlink()
