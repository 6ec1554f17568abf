"""Asking a consumer for messages."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from time import monotonic

from nats.aio.msg import Msg

from stowq.nats import _server_limits
from stowq.nats._errors import Unreachable
from stowq.nats._link import PATIENCE, Link, status
from stowq.nats._loop import Notifier
from stowq.nats._stream import NANOSECONDS, Stream

_SILENCE = 0.05
# For an answer that a busy server still owes. Only one that was lost takes all of this.
_LATENESS = 2


class Pull:
    """One request. It is `over` when it is filled or the server has ended it."""

    __slots__ = ("expires", "missing", "reply", "status")

    def __init__(self, reply: str, count: int, wait: float) -> None:
        self.reply = reply
        self.missing = count
        self.expires = monotonic() + wait
        self.status: str | None = None

    @property
    def over(self) -> bool:
        return self.missing <= 0 or self.status is not None


class Inbox:
    """Where pulled messages arrive. One may come late, after its pull was given up."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._link: Link = stream.link
        self._subject = self._link.new_inbox()
        self._pulls: list[Pull] = []
        self._count = 0
        self._overlapped = False
        self.arrived: list[Msg] = []
        self.since = 0.0
        """None of `arrived` left the server before this time."""
        self.changed = Notifier()

    async def open(self) -> None:
        await self._link.listen(f"{self._subject}.*", self._on_message)

    async def close(self) -> None:
        await self._link.unlisten(f"{self._subject}.*", self._on_message, drain=self.expecting)

    @property
    def expecting(self) -> bool:
        return self._overlapped or not all(pull.over for pull in self._pulls)

    def collect(self) -> list[Msg]:
        arrived, self.arrived = self.arrived, []
        return arrived

    async def pull(self, consumer: str, count: int, wait: float = 0, **limits: int) -> Pull:
        """Ask for up to `count`. The server sends what it has, waiting `wait` for the first."""
        self._count += 1
        body = {"batch": count, "no_wait": True, "expires": round(wait * NANOSECONDS), **limits}
        body |= {name: min(body.get(name, 0), n) for name, n in self._stream.pull_limits.items()}
        pull = Pull(f"{self._subject}.{self._count}", body["batch"], body["expires"] / NANOSECONDS)
        self._pulls = [*(each for each in self._pulls[-3:] if not each.over), pull]
        self._overlapped |= len(self._pulls) > 1
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream.name}.{consumer}"
        if not await self._link.send(subject, json.dumps(body).encode(), pull.reply):
            pull.status = "503"
        return pull

    async def finish(self, pull: Pull, silence: float) -> bool:
        """Wait until `pull` is over. False if nothing came for `silence` seconds before that."""
        while not pull.over:
            missing, until = pull.missing, monotonic() + silence
            await self.changed.wait(silence)
            if not pull.over and pull.missing == missing and monotonic() >= until:
                return False
        return True

    async def _on_message(self, message: Msg) -> None:
        if not message.reply:
            description = (message.headers or {}).get("Description", "")
            self._stream.pull_limits |= _server_limits.pull_limit(description)
            for pull in self._pulls:
                if pull.reply == message.subject:
                    pull.status = status(message)
            self.changed.notify()
            return
        first = not self.arrived
        self.arrived.append(message)
        # A message does not say which pull it answers. Counting it for all ends waits too early at
        # worst, and what comes late is dealt with.
        for pull in self._pulls:
            if not pull.over:
                pull.missing -= 1
                if not pull.missing:
                    self.changed.notify()
        if first:
            self.since = self._link.awake_at
            self.changed.notify()


async def fetch(
    inbox: Inbox, consumer: str, count: int, probe: Callable[[], Awaitable[bool]]
) -> str | None:
    """Bring in up to `count` messages that are ready. Returns the status that ended the pull.

    `probe` says whether the consumer keeps pulls open, and so waits until it has a leader.
    """
    until = monotonic() + PATIENCE
    while monotonic() < until:
        pull = await inbox.pull(consumer, count)
        if not await inbox.finish(pull, _SILENCE):
            # The server keeps a pull open if another took what it was counting on.
            patience = _SILENCE if await probe() else _LATENESS
            if not await inbox.finish(pull, patience):
                return "408"
        if pull.status in (None, "404", "408") or inbox.arrived:
            return pull.status
        await probe()
        await asyncio.sleep(_SILENCE)
    raise Unreachable(f"the consumer {consumer} does not answer")


def numbers(reply: str) -> tuple[str, int, int, int, int]:
    """From the subject for acks: consumer, deliveries, sequence, consumer's sequence, time."""
    tokens = reply.split(".")
    # The longer form starts with a domain and an account.
    name, count, seq, turn, time = tokens[3:8] if len(tokens) == 9 else tokens[5:10]
    return name, int(count), int(seq), int(turn), int(time) // 1000
