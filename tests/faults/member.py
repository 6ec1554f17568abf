"""One producer or worker of a crew: `member.py ROLE NAME QUEUE LOG SETTINGS`.

It tells a log what it does. Appends to one file have one order, in every process. Producers
rest while the log is longer than the file LOG.allowed, so that they cannot outrun its reader.
"""

import json
import os
import random
import runpy
import sys
import threading
import time

import stowq

_LOGS = runpy.run_path(os.path.join(os.path.dirname(__file__), "..", "rig", "logs.py"))
# Leaves room for each producer to number its own messages.
_NUMBERS_PER_PRODUCER = 10**7
# A kill can cut a write only between pages, and so never cuts an entry of this size.
ENTRY_BYTES = 64


def note(log, *entries):
    lines = (" ".join(map(str, entry)).ljust(ENTRY_BYTES - 1) + "\n" for entry in entries)
    _LOGS["write"](log, "".join(lines))


def body(number):
    return b"%d," % number * (1 + number % 23)


def number_in(message):
    number = int(message.value.partition(b",")[0])
    assert message.value == body(number), f"a wrong message: {message.value!r}"
    return number


def produce(name, path, log, allowed, *, durability="disk"):
    chance = random.Random(name)
    queue = stowq.Queue(path, durability=durability)
    first = name * _NUMBERS_PER_PRODUCER
    while True:
        while os.fstat(log).st_size > os.stat(allowed).st_size:
            time.sleep(0.002)
        numbers = range(first, first + chance.choice([1, 1, 1, 5, 30]))
        note(log, ("sending", name, first, len(numbers)))
        if len(numbers) == 1:
            positions = [queue.enqueue(body(first))]
        else:
            positions = queue.enqueue_many(map(body, numbers))
        note(log, *(("confirmed", name, *pair) for pair in zip(numbers, positions, strict=True)))
        first = numbers.stop


def work(name, path, log, *, group="default", failures=0, attempts=None):
    chance = random.Random(name)
    retry = stowq.Retry(attempts=attempts, delay=0.001, factor=1)
    reader = stowq.Queue(path).reader(group, retry=retry)
    while True:
        messages = list(reader.recv_many(20)) if chance.random() < 0.5 else [reader.recv()]
        note(log, *(("holds", name, group, number_in(m), m.position) for m in messages))
        while messages:
            message = messages.pop(0)
            number = number_in(message)
            if chance.random() >= failures:
                note(log, ("done", name, group, number))
                message.ack()
                note(log, ("acked", name, group, number))
                continue
            # The later messages of its key go back with it.
            along = [m for m in messages if m.key is not None and m.key == message.key]
            messages = [m for m in messages if m not in along]
            note(log, *(("returns", name, group, number_in(m)) for m in [message, *along]))
            message.nack("a random failure")


def end_with_the_test():
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    role, name, path, log, settings = sys.argv[1:]
    threading.Thread(target=end_with_the_test, daemon=True).start()
    descriptor = _LOGS["open_to_append"](log)
    if role == "produce":
        produce(int(name), path, descriptor, f"{log}.allowed", **json.loads(settings))
    else:
        work(int(name), path, descriptor, **json.loads(settings))
