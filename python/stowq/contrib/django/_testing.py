"""`testing()` for Django, whose connections, and so a test's transaction, belong to one thread."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async

from stowq.tasks._testing import Testing


class DjangoTesting(Testing):
    """Crosses between sync and async code through asgiref, which keeps queries on that thread."""

    async def drain_async(self) -> int:
        return await sync_to_async(self.drain)()

    def _wait(self, awaitable: Awaitable[Any]) -> Any:
        async def awaiting() -> Any:
            return await awaitable

        if asyncio._get_running_loop():  # asgiref refuses to block a loop.
            return super()._wait(awaitable)
        return async_to_sync(awaiting)()
