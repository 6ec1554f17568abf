import asyncio
import decimal
from contextvars import ContextVar, copy_context

import pytest

import stowq

tenant = ContextVar("tenant")


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_handler_sees_the_callers_context_and_not_the_last_messages(tmp_path, is_async):
    seen = []

    def handle(message):
        seen.append((tenant.get(), decimal.getcontext().prec))
        tenant.set(message.value)
        decimal.getcontext().prec = 3
        if len(seen) == 3:
            reader.close()

    async def handle_later(message):
        await asyncio.sleep(0)
        handle(message)

    def consume():
        tenant.set("caller")
        decimal.setcontext(decimal.Context(prec=50))
        asyncio.run(reader.consume_async(handle_later)) if is_async else reader.consume(handle)

    with stowq.Queue(tmp_path / "queue") as queue, queue.reader() as reader:
        queue.enqueue_many(["a", "b", "c"])
        copy_context().run(consume)
    assert seen == [("caller", 50)] * 3
