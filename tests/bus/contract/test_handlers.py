"""One event's handler leaves nothing behind for the next, and an event shows its bytes."""

import asyncio
import contextvars
import json
import logging
import traceback
from dataclasses import dataclass

import pytest

import stowq
from rig.topics import publish, receive
from rig.waiting import DEADLINE, eventually

tenant = contextvars.ContextVar("tenant", default=None)


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["def", "async def", "def around async def"])
async def test_each_event_starts_from_a_clean_context(bus, topic, kind):
    seen = []

    def plain(event):
        seen.append(tenant.get())
        tenant.set(event.value)

    async def coroutine(event):
        plain(event)
        await asyncio.sleep(0.001)
        assert tenant.get() == event.value

    handlers = {"def": plain, "async def": coroutine}
    topic.subscribe("g", retry=stowq.Retry(attempts=1))(handlers.get(kind, lambda e: coroutine(e)))
    publish(topic, "abc")
    token = tenant.set("whoever starts the bus")
    async with bus.running():
        assert await bus.wait_idle_async(DEADLINE)
    tenant.reset(token)
    assert seen == [None] * 3
    assert topic.stats().groups["g"].dead == 0


def test_a_monitors_listeners_share_no_context_with_each_other_or_the_publisher(bus):
    topic, seen = bus.topic("t", capacity=1), []

    def listener(news):
        seen.append(tenant.get())
        tenant.set("listener")

    def publisher():
        tenant.set("publisher")
        topic.publish("a")
        return tenant.get()

    bus.monitor.on_high_watermark(listener)
    bus.monitor.on_high_watermark(listener)
    assert contextvars.Context().run(publisher) == "publisher"
    eventually(lambda: len(seen) == 2)
    assert seen == [None, None]


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


class BadNotes(Exception):
    @property
    def __notes__(self):
        raise RuntimeError


class Empty(Exception):
    def __len__(self):
        return 0


class Undecided(Exception):
    def __bool__(self):
        raise RuntimeError


class NotUnicode(Exception):
    def __str__(self):
        return "\udc80"


@pytest.mark.parametrize("kind", [LookupError, Unprintable, BadNotes, Empty, Undecided, NotUnicode])
@pytest.mark.parametrize("is_async", [False, True])
def test_any_exception_is_in_the_log_record_and_harms_only_its_event(
    bus, topic, caplog, kind, is_async
):
    handled = []

    def plain(event):
        if event.value == "bad":
            raise kind
        handled.append(event.value)

    async def coroutine(event):
        plain(event)

    topic.subscribe("g", retry=stowq.Retry(delays=[0.001]))(coroutine if is_async else plain)
    publish(topic, ["bad", "good"])
    with bus.running():
        assert bus.wait_idle(DEADLINE / 6)
    assert handled == ["good"]
    [dead] = topic.dead_letters("g")
    assert dead.error.startswith(kind.__name__)
    records = [record for record in caplog.records if record.exc_info]
    assert [each.levelno for each in records] == [logging.WARNING, logging.ERROR]
    for each in records:
        # One that cannot be shown has a stand-in, which names it.
        assert each.exc_info[0] is kind or kind.__name__ in str(each.exc_info[1])
        assert traceback.extract_tb(each.exc_info[2])[-1].name == "plain"
    assert all("of topic 'orders'" in each.msg for each in records)


def test_an_event_has_its_raw_bytes_however_it_comes(bus):
    topic, events = bus.topic("t", codec="json"), []
    topic.publish({"id": 1})

    @topic.subscribe("g", retry=stowq.Retry(attempts=1))
    def fail(event):
        events.append(event)
        raise LookupError

    with bus.running():
        assert bus.wait_idle(DEADLINE)
    events += [receive(topic.consumer()), *topic.replay(), *topic.dead_letters("g")]
    assert [json.loads(event.raw) for event in events] == [{"id": 1}] * 4
    topic.publish_many([b"\xff", [2]], atomic=False)
    assert [event.raw for event in topic.replay()][1:] == [b"\xff", b"[2]"]


@dataclass
class Renamed:
    amount: int


def test_a_decode_error_names_the_topic_the_partition_and_the_offset(reopen):
    written = reopen().topic("t", partitions=2, codec="json")
    written.publish({"amount": 1}, partition=1)
    offset = written.publish({"cents": 2}, partition=1).offset
    bus = reopen()
    topic = bus.topic("t", type=Renamed)
    named = f"offset {offset} of partition 1 of topic 't' cannot be decoded: Object missing"
    batch = topic.consumer().recv_many(2, timeout=DEADLINE)
    for read in (lambda: batch.values, lambda: batch[1].value):
        with pytest.raises(stowq.DecodeError, match=named):
            read()
    assert batch[1].raw == b'{"cents":2}'
    topic.subscribe("g", retry=stowq.Retry(attempts=1))(lambda event: event.value)
    with bus.running():
        assert bus.wait_idle(DEADLINE)
    [dead] = topic.dead_letters("g")
    assert named in dead.error
