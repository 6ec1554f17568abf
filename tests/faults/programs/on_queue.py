"""The workload on a queue: `on_queue.py produce`, or `on_queue.py work`."""

import os
import signal
import sys

import mishaps
import workload

import stowq

queue = stowq.Queue(os.environ["STORE"])


def send(bodies):
    items = [
        stowq.Item(body, key=workload.key(n), delay=workload.delay(n), dedup_id=str(n))
        for n, body in bodies.items()
    ]
    try:
        return list(queue.enqueue_many(items)), None
    except stowq.Error as error:
        return [None] * len(items), error


def work():
    handle = workload.Handler(os.environ["NOTES"])
    reader = queue.reader(retry=stowq.Retry(attempts=workload.ATTEMPTS, delay=workload.RETRY_DELAY))
    signal.signal(signal.SIGTERM, lambda *_: reader.close())
    reader.consume(lambda message: handle(message.value))


with queue:
    mishaps.start(send)
    workload.serve_requests(send) if sys.argv[1] == "produce" else work()
