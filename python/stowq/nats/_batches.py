"""Sending many messages at once, in order, to a server that may turn any of them away.

From 2.11 on, a busy server refuses single messages of a stream and takes those behind them, which
would then come before the resent ones. An atomic batch, which 2.12 added, is stored whole or not.
A stream with one replica stages each batch in files, so there a chain is tried first.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from secrets import token_hex
from typing import Literal

from stowq.nats import _wire
from stowq.nats._link import Headers, Link, Request

FIRST_TO_REFUSE = (2, 11)
FIRST_WITH_BATCHES = (2, 12)
LARGEST = 1000
"""The server's default for `max_batch_size`."""
SMALLEST, SMALLEST_IN_FILES = 8, 64
"""Fewer go faster one by one."""

_MAX_BYTES = 4 << 20
_BATCH_HEADER_BYTES = 96
_HAS_DUPLICATE = 10201


def fitting(link: Link, requests: Sequence[Request]) -> int:
    """How many of `requests`, from the first on, can be one batch."""
    ids, total = set[str](), 0
    for _, body, headers in requests:
        assert headers is not None
        head = _wire.size(headers) + _BATCH_HEADER_BYTES
        total += head + len(body)
        too_large = head > _wire.MAX_HEADER_BYTES or head + len(body) > link.max_payload
        if too_large or total > _MAX_BYTES or headers[_wire.ID] in ids:
            break
        ids.add(headers[_wire.ID])
    return len(ids)


def chained(requests: Sequence[Request]) -> list[Request]:
    """Each is stored only right after the one before it, so any gap or other write ends it."""
    chain: list[Request] = []
    condition: Headers = {}
    for subject, body, headers in requests:
        assert headers is not None
        chain.append((subject, body, condition | headers))
        condition = {"Nats-Expected-Last-Msg-Id": headers[_wire.ID]}
    return chain


async def send(link: Link, requests: Sequence[Request]) -> range | Literal["repeats", "failed"]:
    """The sequences. One that "failed" may be stored all the same, which its ids will show."""
    id, count = token_hex(8), len(requests)
    marks = [{"Nats-Batch-Id": id, "Nats-Batch-Sequence": str(n + 1)} for n in range(count)]
    marks[-1]["Nats-Batch-Commit"] = "1"
    *_, reply = await link.ask(
        [
            (subject, body, mark | (headers or {}))
            for (subject, body, headers), mark in zip(requests, marks, strict=True)
        ]
    )
    answer = json.loads(reply.data) if reply and reply.data else {}
    if "error" in answer:
        return "repeats" if answer["error"].get("err_code") == _HAS_DUPLICATE else "failed"
    if answer.get("count") != count:
        return "failed"
    return range(answer["seq"] + 1 - count, answer["seq"] + 1)
