"""`traveller.py STOP ENDING` finds what the last stop left in this folder, and leaves the like."""

import os
import sys

import stowq

stop, ending = int(sys.argv[1]), sys.argv[2]
queue, bus = stowq.Queue("queue", section_bytes="64KiB"), stowq.Bus("bus")
topic, app = bus.topic("orders", partitions=2), stowq.Tasks("tasks")


@app.task(name="double", rate_limit="1000/s")
def double(number: int) -> int:
    return 2 * number


def values(stop):
    return [f"{stop} {number} żółć\r\n" * 20 for number in range(500)]


if stop:
    reader = queue.reader()
    urgent = reader.try_recv()
    assert urgent.priority == 1
    urgent.ack()
    (batch := reader.recv_many(500, timeout=0)).ack()
    assert batch.values == values(stop - 1)
    assert [letter.value for letter in queue.dead_letters()] == list(range(stop))
    with topic.consumer("billing") as consumer:
        assert consumer.recv(30).value == stop - 1
        consumer.commit()
    app.worker(processes=0, burst=True).run()
    assert [app.job(name=f"job-{each}").result(0) for each in range(stop)] == [0, 2][:stop]

queue.enqueue(stop)
queue.reader().try_recv().reject("it is bad")
queue.enqueue_many(values(stop))
queue.enqueue("urgent", priority=1)
topic.publish(stop, key="one")
double.using(job_name=f"job-{stop}").enqueue(stop)
print("done", flush=True)
if ending == "die":
    os._exit(0)
