import asyncio
import contextvars
from dataclasses import dataclass

import pytest

import stowq
from rig.waiting import eventually_async


@dataclass
class Shipped:
    order: int


class ShippedAbroad(Shipped):
    pass


@pytest.fixture
def events():
    return stowq.Bus().events


def test_a_handler_gets_its_class_and_subclasses_from_when_it_is_added(events):
    every, abroad = [], []
    events.emit(Shipped(0))
    events.on(Shipped, every.append)
    events.on(ShippedAbroad)(abroad.append)
    for event in (Shipped(1), ShippedAbroad(2), "something else"):
        events.emit(event)
    events.off(Shipped, every.append)
    events.emit(Shipped(3))
    assert (every, abroad) == ([Shipped(1), ShippedAbroad(2)], [ShippedAbroad(2)])


def test_a_failing_handler_is_logged_and_not_retried_and_harms_no_other(events, caplog):
    seen = []

    async def fail_later(event):
        seen.append("async")
        raise KeyError

    events.on(Shipped, lambda event: seen.append("plain") or 1 / 0)
    events.on(Shipped, fail_later)
    events.on(Shipped, seen.append)
    events.emit(Shipped(1))
    assert seen == ["plain", "async", Shipped(1)]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError, KeyError]


@pytest.mark.anyio
async def test_on_a_loop_async_handlers_are_awaited_or_become_tasks(events):
    seen = []

    @events.on(Shipped)
    async def note(event):
        await asyncio.sleep(0)
        seen.append(event.order)

    await events.emit_async(Shipped(1))
    events.emit(Shipped(2))
    assert seen == [1]
    await eventually_async(lambda: seen == [1, 2])


def test_mixing_up_an_event_and_its_class_is_refused(events):
    with pytest.raises(TypeError, match="class"):
        events.on(Shipped(1), print)
    with pytest.raises(TypeError, match="not its class"):
        events.emit(Shipped)
    with pytest.raises(TypeError, match="function"):
        events.on(Shipped, "print")


@pytest.mark.parametrize("emit", ["emit", "emit_async"])
def test_each_handler_has_a_copy_of_the_emitters_context(emit):
    tenant, seen, events = contextvars.ContextVar("tenant"), [], stowq.Bus().events

    def plain(event):
        seen.append(tenant.get())
        tenant.set("a handler's")

    async def coroutine(event):
        await asyncio.sleep(0)
        plain(event)

    async def emitter():
        tenant.set("the emitter's")
        await (getattr(events, emit)(1) or asyncio.sleep(0))
        await eventually_async(lambda: len(seen) == 4)
        return tenant.get()

    for handler in (plain, coroutine, coroutine, plain):
        events.on(int, handler)
    assert asyncio.run(emitter()) == "the emitter's"
    assert seen == ["the emitter's"] * 4
