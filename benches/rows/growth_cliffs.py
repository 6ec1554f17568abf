"""The cost of work at one size and at ten times that. CPU time holds even on a busy machine."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice

import stowq
from benches.harness import AtMost, Row, Trial
from benches.http_servers import KEY

Work = Callable[[int, Trial], float | None]

# Tenfold and twofold, with room for noise and for the caches.
_IN_STEP, _FLAT = 15, 2
_ROOM, _WORK_SECONDS = 10, 0.01
_MESSAGES, _JOBS = 200, 1000
# The peak of a child counts that of its parent, so a small process stands in between.
_PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "stowq", *sys.argv[1:]], check=True, stdout=subprocess.PIPE)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak / (1e6 if sys.platform == "darwin" else 1e3))
"""


def tenfold(
    name: str, title: str, size: int, most: float, unit: str = "s of CPU", rounds: int = 1
) -> Callable[[Work], Work]:
    """Make a row of work that returns its cost, or measures it with `cpu`."""
    few, many = f"{size:,}", f"{10 * size:,}"
    target = AtMost(most, f"cost, {many} against {few}", lambda costs: costs[many] / costs[few])
    name = f"growth-cliff-{name}"
    row = Row(name, title, unit=unit, targets=[target], suite="growth", max_rounds=rounds)

    def cost(work: Work, count: int, trial: Trial) -> float:
        return work(trial.scaled(count), trial) or trial.seconds

    def register(work: Work) -> Work:
        row.contender(few, role="ours")(partial(cost, work, size))
        row.contender(many, role="ours")(partial(cost, work, 10 * size))
        return work

    return register


@contextmanager
def cpu(trial: Trial) -> Iterator[None]:
    started = time.process_time()
    yield
    trial.seconds += time.process_time() - started


def commit_each(count: int, trial: Trial, *, batched: bool) -> None:
    values = trial.messages(count)
    with stowq.Bus(trial.path, durability="process") as bus:
        (topic := bus.topic("events")).publish_many(values)
        with topic.consumer("readers", auto_commit=False) as consumer:
            events = list(consumer.recv_many(count) if batched else islice(consumer, count))
            with cpu(trial):
                for event in events:
                    consumer.commit(event)
    trial.check(values, [event.value for event in events])


for name, how in {"commit": "singly", "commit-batch": "in one batch"}.items():
    tenfold(name, f"`commit(event)` for each of more events, received {how}", 2000, _IN_STEP)(
        partial(commit_each, batched=name != "commit")
    )


@tenfold("full", f"More `enqueue_async` calls that wait on a queue of {_ROOM}", 1000, _IN_STEP)
def wait_for_room(count: int, trial: Trial) -> None:
    values = trial.messages(count)

    async def pass_through(queue: stowq.Queue[bytes]) -> list[bytes]:
        reader, received = queue.reader(), list[bytes]()
        writes = asyncio.gather(*map(queue.enqueue_async, values))
        while len(received) < count:
            with await reader.recv_many_async(_ROOM) as batch:
                received += batch.values
            await asyncio.sleep(_WORK_SECONDS)
        await writes
        return received

    with stowq.Queue[bytes](trial.path, durability="process", max_items=_ROOM) as queue, cpu(trial):
        trial.check(values, asyncio.run(pass_through(queue)))


@tenfold("topics", "Make more topics", 100, _IN_STEP)
def open_topics(count: int, trial: Trial) -> None:
    names = [f"topic-{number}" for number in range(count)]
    with cpu(trial), stowq.Bus(trial.path) as bus:
        for name in names:
            bus.topic(name)
        trial.check(names, bus.topics)


@tenfold("reopen", "Open more topics again", 100, _IN_STEP)
def reopen_topics(count: int, trial: Trial) -> None:
    trial.fork(open_topics, count, trial).result()
    open_topics(count, trial)


@tenfold("streams", "Make more streams", 100, _IN_STEP)
def make_streams(count: int, trial: Trial) -> None:
    import httpx

    from stowq.streams import create_app

    async def make() -> list[int]:
        app = create_app(trial.path, api_key=KEY)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), headers={"X-API-Key": KEY})
        post = partial(client.post, "http://stowq/admin/streams")
        async with app.running(), client:
            with cpu(trial):
                return [(await post(json={"streamId": f"s{n}"})).status_code for n in range(count)]

    trial.check([201] * count, asyncio.run(make()))


@tenfold("groups", "Add more groups to a queue", 100, _IN_STEP)
def add_groups(count: int, trial: Trial) -> None:
    names = [f"group-{number}" for number in range(count)]
    with stowq.Queue(trial.path) as queue:
        with cpu(trial):
            for name in names:
                queue.add_group(name)
        trial.check(names, queue.groups)


# A round takes a few hundredths of a second of CPU, so one alone is mostly noise.
@tenfold(
    "threads", f"{_MESSAGES} messages, one at a time, to more waiting threads", 100, _FLAT, rounds=5
)
def wake_threads(count: int, trial: Trial) -> None:
    values, received = trial.messages(_MESSAGES), list[bytes]()

    def receive(reader: stowq.Reader[bytes]) -> None:
        for message in reader:
            message.ack()
            received.append(message.value)

    with ThreadPoolExecutor(count) as pool, stowq.Queue(trial.path, durability="process") as queue:
        for reader in [queue.reader() for _ in range(count)]:
            pool.submit(receive, reader)
        with cpu(trial):
            for value in values:
                queue.enqueue(value)
                trial.wait_until(partial(received.__contains__, value))
    trial.check(values, received)


@tenfold("queues", f"{_JOBS:,} jobs in one queue, to a worker of more queues", 100, _FLAT)
def serve_queues(count: int, trial: Trial) -> None:
    names = [f"queue-{number}" for number in range(count)]
    app, times = stowq.Tasks(trial.path, queues=names), list[float]()

    @app.task(name="note")
    def note() -> None:
        times.append(time.process_time())

    for name in names:
        note.using(queue=name).enqueue()
    note.using(queue=names[0]).enqueue_many(() for _ in range(_JOBS))
    app.worker(processes=0, burst=True).run()
    trial.check([count + _JOBS], [len(times)])
    trial.seconds = times[-1] - times[-_JOBS]


@tenfold("import", "`stowq import --in-parts` of more lines", 50_000, _FLAT, "MB at the peak")
def import_lines(count: int, trial: Trial) -> float:
    values, file, path = trial.messages(count), trial.path / "lines", trial.path / "queue"
    file.write_text("".join(f"{json.dumps({'text': value.decode()})}\n" for value in values))
    arguments = ["import", "--in-parts", str(path), str(file)]
    peak = subprocess.check_output([sys.executable, "-c", _PEAK, *arguments])
    with stowq.Queue(path) as queue:
        trial.check(values, [record.raw for record in queue.replay()])
    return float(peak)
