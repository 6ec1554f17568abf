"""Pulling messages from a consumer, and on top of that, reading a stream in order."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from itertools import chain
from secrets import token_hex
from time import monotonic

from nats.aio.msg import Msg

from stowq.nats._client.connection import RETRY_SECONDS, Unreachable, status
from stowq.nats._client.loop import Notifier
from stowq.nats._client.stream import NANOSECONDS, Stored, Stream, pull_limit

# A pull that does not wait is answered within this long, unless the server has kept it open.
_SILENCE = 0.05
# For an answer that a busy server still owes. Only one that was lost takes all of this.
_LATENESS = 2

# Making a consumer costs a cluster about as much as this many single reads.
_SINGLE_READS = 16
_PAGE = 1000
_PAGE_BYTES = 4 << 20
_IDLE_LIMIT = 30
_SCAN_SILENCE = 1

RENEW = b"+WPI"
# Far enough for any delay, and near enough not to overflow the server's clock.
_LONGEST_NAK = 100 * 365 * 86_400 * NANOSECONDS


@dataclass(slots=True)
class Pull:
    """One request. It is `over` when it is filled or the server has ended it."""

    reply: str
    missing: int
    expires: float
    status: str | None = None

    @property
    def over(self) -> bool:
        return self.missing <= 0 or self.status is not None


class Inbox:
    """Where pulled messages arrive. One may come late, after its pull was given up."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._connection = stream.connection
        self._subjects = f"{self._connection.new_inbox()}.*"
        self._pulls: dict[str, list[Pull]] = {}
        """The latest few, by consumer."""
        self._count = 0
        self._overlapped = False
        self.arrived: list[Msg] = []
        self.since = 0.0
        """None of `arrived` left the server before this time."""
        self.changed = Notifier()

    async def open(self) -> None:
        await self._connection.subscribe(self._subjects, self._on_message)

    async def close(self) -> None:
        await self._connection.unsubscribe(self._subjects, self._on_message, drain=self.expecting)

    @property
    def expecting(self) -> bool:
        return self._overlapped or not all(pull.over for pull in chain(*self._pulls.values()))

    def collect(self) -> list[Msg]:
        arrived, self.arrived = self.arrived, []
        return arrived

    async def pull(self, consumer: str, count: int, wait: float = 0, **limits: int) -> Pull:
        """Ask for up to `count`. The server sends what it has, waiting `wait` for the first."""
        self._count += 1
        body = {"batch": count, "no_wait": True, "expires": round(wait * NANOSECONDS), **limits}
        body |= {name: min(body.get(name, 0), n) for name, n in self._stream.pull_limits.items()}
        expires = monotonic() + body["expires"] / NANOSECONDS
        pull = Pull(self._subjects.replace("*", str(self._count)), body["batch"], expires)
        earlier = [each for each in self._pulls.get(consumer, [])[-3:] if not each.over]
        self._pulls[consumer] = [*earlier, pull]
        self._overlapped |= bool(earlier)
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream.name}.{consumer}"
        if not await self._connection.send(subject, json.dumps(body).encode(), pull.reply):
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
            self._stream.pull_limits |= pull_limit(description)
            for pull in chain(*self._pulls.values()):
                if pull.reply == message.subject:
                    pull.status = status(message)
            self.changed.notify()
            return
        first = not self.arrived
        self.arrived.append(message)
        if len(self._pulls) == 1:
            [pulls] = self._pulls.values()
        else:
            pulls = self._pulls.get(numbers(message.reply)[0], [])
        # A message does not say which of its consumer's pulls it answers, so it counts for all. At
        # worst a wait then ends early, and the rest is picked up from `arrived` later.
        for pull in pulls:
            if pull.missing > 0 and pull.status is None:
                pull.missing -= 1
                if not pull.missing:
                    self.changed.notify()
        if first:
            self.since = self._connection.awake_at
            self.changed.notify()


async def fetch(
    inbox: Inbox, consumer: str, count: int, probe: Callable[[], Awaitable[bool]]
) -> str | None:
    """Bring in up to `count` messages that are ready. Returns the status that ended the pull.

    That is None if it was filled, "404" if the consumer had no more, and "408" if it expired.

    `probe` says whether the consumer keeps pulls open, and so waits until it has a leader.
    """
    until = monotonic() + RETRY_SECONDS
    while monotonic() < until:
        pull = await inbox.pull(consumer, count)
        if not await inbox.finish(pull, _SILENCE):
            # The server keeps a pull open if another took what it was counting on.
            silence = _SILENCE if await probe() else _LATENESS
            if not await inbox.finish(pull, silence):
                return "408"
        if pull.status in (None, "404", "408") or inbox.arrived:
            return pull.status
        await probe()
        await asyncio.sleep(_SILENCE)
    raise Unreachable(f"the consumer {consumer} does not answer")


def nak(delay: int) -> bytes:
    """Deliver it again after `delay` microseconds."""
    return b'-NAK {"delay":%d}' % min(delay * 1000, _LONGEST_NAK) if delay > 0 else b"-NAK"


def numbers(reply: str) -> tuple[str, int, int, int, int]:
    """From the subject for acks: consumer, deliveries, sequence, consumer's sequence, time."""
    tokens = reply.split(".")
    # The longer form starts with a domain and an account.
    name, count, seq, number, time = tokens[3:8] if len(tokens) == 9 else tokens[5:10]
    return name, int(count), int(seq), int(number), int(time) // 1000


class Scan:
    """Reads a stream in order, claiming nothing.

    Short stretches are read from the leader, and long ones through an ephemeral consumer. Only the
    leader is trusted to say where the stream ends, since the consumer may be on a lagging replica.
    """

    def __init__(self, stream: Stream, subject: str, start: int, *, bodies: bool = True) -> None:
        self._stream = stream
        self._subject = subject
        self._bodies = bodies
        self.next = max(start, 1)
        self.is_caught_up = False
        """Whether the last page took all that the consumer had."""
        self._streak = 0
        self._consumer: tuple[str, Inbox] | None = None
        self._delivered = 0
        self.lock = asyncio.Lock()
        """Held around `page` where another task may call `close` meanwhile."""

    async def page(self) -> list[Stored]:
        """The next few messages, or none at the present end."""
        page = await self._pulled() if self._streak >= _SINGLE_READS else []
        if not page:
            self.is_caught_up = False
            [stored] = await self._stream.find([{"seq": self.next, "next_by_subj": self._subject}])
            page = [stored] if stored else []
            self._streak = self._streak + 1 if stored else 0
        if page:
            self.next = page[-1].seq + 1
        return page

    async def close(self) -> None:
        async with self.lock:
            await self._drop_consumer()

    async def _drop_consumer(self) -> None:
        self._streak = 0
        if self._consumer:
            (name, inbox), self._consumer = self._consumer, None
            await inbox.close()
            # If this is lost, the server deletes the consumer when it has been idle.
            await self._stream.try_call("CONSUMER.DELETE", consumer=name)

    async def _pulled(self) -> list[Stored]:
        name, inbox = self._consumer or await self._make_consumer()
        pull = await inbox.pull(name, _PAGE, max_bytes=_PAGE_BYTES)
        healthy = await inbox.finish(pull, _SCAN_SILENCE)
        page = []
        for message in inbox.collect():
            _, _, seq, number, time = numbers(message.reply)
            if number != self._delivered + 1:
                healthy = False  # One was lost on the way.
                break
            self._delivered = number
            if seq >= self.next:
                page.append(Stored(seq, message.subject, message.headers or {}, message.data, time))
        self.is_caught_up = healthy and pull.status in ("404", "408")
        if not healthy or not page:
            await self._drop_consumer()
        return page

    async def _make_consumer(self) -> tuple[str, Inbox]:
        name, inbox = f"scan_{token_hex(8)}", Inbox(self._stream)
        self._consumer, self._delivered = (name, inbox), 0
        config = {
            "name": name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.next,
            "filter_subject": self._subject,
            "ack_policy": "none",
            "headers_only": not self._bodies,
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": _IDLE_LIMIT * NANOSECONDS,
        }
        await inbox.open()
        body = {"stream_name": self._stream.name, "config": config}
        # If it fails, so does the pull, and single reads go on.
        await self._stream.try_call("CONSUMER.CREATE", body, name)
        return name, inbox


async def pages(
    stream: Stream, subject: str, start: int = 1, *, bodies: bool = True
) -> AsyncGenerator[list[Stored]]:
    """All from `start` to the present end. Leaving early needs `contextlib.aclosing`."""
    scan, end = Scan(stream, subject, start, bodies=bodies), 0
    try:
        while page := await scan.page():
            yield page
            # Under steady writes no read is ever empty, so catching up is the end too, once the
            # consumer has passed what the leader had.
            if scan.is_caught_up and scan.next >= (end := end or (await stream.span()).end):
                return
    finally:
        await scan.close()
