"""One worker's request for messages, and how long it goes on waiting."""

import asyncio
from collections.abc import Awaitable


class Poll:
    def __init__(self, max_items: int, wait: float, lease: float) -> None:
        self.max_items, self.lease = max_items, lease
        self.is_abandoned = False
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + wait
        self._timeout: asyncio.Timeout | None = None

    @property
    def may_wait(self) -> bool:
        return self._loop.time() < self._deadline

    async def wait_for(self, awaitable: Awaitable[object]) -> bool:
        """False if the wait ended first, which has cancelled `awaitable`."""
        try:
            async with asyncio.timeout_at(self._deadline) as self._timeout:
                await awaitable
        except TimeoutError:
            return False
        finally:
            self._timeout = None
        return True

    def end_wait(self) -> None:
        self._deadline = self._loop.time()
        if self._timeout is not None and not self._timeout.expired():
            self._timeout.reschedule(self._deadline)

    def abandon(self) -> None:
        """End the wait, and have whatever is taken for it given back."""
        self.is_abandoned = True
        self.end_wait()
