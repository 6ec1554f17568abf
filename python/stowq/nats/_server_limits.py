"""The limits that an operator has set on a server or an account, as its answers tell them."""

from __future__ import annotations

import json
import re
from typing import Any

from stowq.nats._link import PATIENCE, Link

# A stream's `max_bytes` is reserved in full. So each takes a share of what is still free, which
# leaves room for the next, however many there are.
SHARE = 16
_LARGEST_RESERVATION = 1 << 30
# For an account with no limit of its own, which cannot learn how much its servers have.
_BLIND_RESERVATION = 256 << 20
SMALLEST_RESERVATION = 1 << 20

_UNITS = {"h": 3600e9, "ms": 1e6, "m": 60e9, "s": 1e9}
_WINDOW = re.compile(r"duplicates window .* server limit of (\S+)")
_PULL = re.compile(r"Exceeded MaxRequest(Batch|Expires|MaxBytes) of (\S+)")
_PULL_FIELDS = {"Batch": "batch", "Expires": "expires", "MaxBytes": "max_bytes"}


def longest_window(description: str) -> int | None:
    """The duplicate window, in nanoseconds, if that is why a stream was refused."""
    found = _WINDOW.search(description)
    return _nanoseconds(found[1]) if found else None


def pull_limit(description: str) -> dict[str, int]:
    """The field of a pull and its largest value, if that is why the pull was refused."""
    if not (found := _PULL.search(description)):
        return {}
    field = _PULL_FIELDS[found[1]]
    return {field: _nanoseconds(found[2]) if field == "expires" else int(found[2])}


async def reservation(link: Link, replicas: int) -> int:
    """The `max_bytes` for a new stream, in an account that demands one."""
    usage, copies = await _usage(link, replicas)
    limits, size = usage.get("limits", {}), _BLIND_RESERVATION
    if (total := limits.get("max_storage", -1)) > 0:
        # A 2.9 server does not say what is reserved, so each stream is taken to have its share.
        assumed = total - round(total * (1 - 1 / SHARE) ** usage.get("streams", 0))
        free = total - max(usage.get("reserved_storage", assumed), usage.get("storage", 0))
        size = min(max(free // SHARE // copies, SMALLEST_RESERVATION), _LARGEST_RESERVATION)
    largest: int = limits.get("storage_max_stream_bytes", -1)
    return min(size, largest) if largest > 0 else size


async def free_bytes(link: Link, replicas: int) -> int | None:
    """How much more the account may store in a stream. None if it has no limit."""
    usage, copies = await _usage(link, replicas)
    total: int = usage.get("limits", {}).get("max_storage", -1)
    return int(total - usage.get("storage", 0)) // copies if total > 0 else None


async def _usage(link: Link, replicas: int) -> tuple[dict[str, Any], int]:
    """The account's limits and usage, and how many times a stored byte counts in them."""
    [reply] = await link.exchange([("$JS.API.INFO", b"", None)], PATIENCE)
    account = json.loads(reply.data)
    # A tier's limit already allows for its replicas.
    tier = account.get("tiers", {}).get(f"R{replicas}")
    return (tier, 1) if tier else (account, replicas)


def _nanoseconds(duration: str) -> int:
    """From Go's form, such as "1m30s"."""
    parts = re.findall(r"([\d.]+)(h|ms|m|s)", duration)
    return round(sum(float(number) * _UNITS[unit] for number, unit in parts))
