"""What Django does around a request, done around a job or a hook.

The active language, time zone and URL configuration are context variables, which a job gets anew.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.conf import settings
from django.core.cache import caches
from django.db import connections, reset_queries
from django.urls import set_script_prefix


def set_defaults() -> None:
    """`django.setup` has set the prefix of URLs, but only in its own context."""
    set_script_prefix(settings.FORCE_SCRIPT_NAME or "/")


@contextmanager
def fresh_connections() -> Iterator[None]:
    """Closes old connections, so that a worker outlives a restart of its database."""
    # A transaction that is open already is that of whoever started the worker.
    outer = {each.alias for each in connections.all(initialized_only=True) if each.in_atomic_block}
    reset_queries()
    _close(but=outer, only_old=True)
    try:
        yield
    finally:
        _close(but=outer, only_old=True)
        caches.close_all()


@asynccontextmanager
async def own_connections() -> AsyncIterator[None]:
    """As under ASGI: one thread for all blocking calls, whose connections end with it."""

    def close() -> None:
        _close(but=set(), only_old=False)
        caches.close_all()

    async with ThreadSensitiveContext():
        try:
            yield
        finally:
            await sync_to_async(close)()


def _close(*, but: set[str], only_old: bool) -> None:
    for connection in connections.all(initialized_only=True):
        if connection.alias in but:
            continue
        if connection.in_atomic_block:
            # Left open by the job, it would take in the work of all later ones, and never commit.
            connection.close()
            del connections[connection.alias]
        elif only_old:
            connection.close_if_unusable_or_obsolete()
        else:
            connection.close()
