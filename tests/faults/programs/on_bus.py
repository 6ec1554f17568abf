"""The workload on a bus: `on_bus.py produce`, or `on_bus.py work`."""

import os
import sys

import mishaps
import workload

import stowq

bus = stowq.Bus(os.environ["STORE"])
topic = bus.topic("work", partitions=2)


def send(bodies):
    items = [stowq.Item(body, key=workload.key(number)) for number, body in bodies.items()]
    try:
        return [receipt.offset for receipt in topic.publish_many(items)], None
    except stowq.Error as error:
        receipts = getattr(error, "receipts", [None] * len(bodies))
        return [receipt and receipt.offset for receipt in receipts], error


def work():
    handle = workload.Handler(os.environ["NOTES"])
    retry = stowq.Retry(attempts=workload.ATTEMPTS, delay=workload.RETRY_DELAY)
    topic.subscribe(group="workers", retry=retry)(lambda event: handle(event.value))
    bus.run()


with bus:
    mishaps.start(send)
    workload.serve_requests(send) if sys.argv[1] == "produce" else work()
