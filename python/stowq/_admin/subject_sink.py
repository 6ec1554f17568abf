"""Forwarding to a NATS subject of the user's own, in a form that needs no stowq to read."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256

from stowq._admin.forward import BrokerUnavailable, Copy, Finish
from stowq._admin.payloads import plain_bytes
from stowq._backend.front.arguments import microseconds
from stowq._backend.location import shown
from stowq._errors import TooLarge
from stowq.nats import Unreachable
from stowq.nats._client import loop
from stowq.nats._client.address import parse, url_below
from stowq.nats._client.connection import Connection, Headers
from stowq.nats._client.subject import NothingListens, Subject, checked_subject
from stowq.nats._queue import wire

_SOURCE = "Stowq-Queue"
# Subscribers send no replies, so a round must arrive before the connection counts as silent.
_ROUND_BYTES = 256 * 1024


class SubjectSink:
    """With `needs_listener`, it is an error if nothing takes the first message."""

    def __init__(
        self, url: str, subject: str, tell: Callable[[str], None], *, needs_listener: bool
    ) -> None:
        # An address needs a name, of which only the absence matters here.
        address = parse(url_below(url, "none"))
        if address.name != "none":
            raise ValueError(f"{shown(url)} names a queue: with --subject, give only the servers")
        self._servers = address.servers
        self._name = checked_subject(subject)
        self._tell = tell
        self._needs_listener = needs_listener
        self._has_published = False
        self._subject: Subject | None = None

    def connect(self, sources: Sequence[str]) -> None:
        with self._waiting_out_outages():
            self._current()

    def send(self, source: str, copies: Sequence[Copy]) -> Finish:
        messages = [_message(self._name, source, copy) for copy in copies]
        unsent, refused = deque(range(len(copies))), dict[int, str]()

        def finish() -> dict[int, str]:
            with self._waiting_out_outages():
                subject = self._current()
                while unsent:
                    chosen = _round(unsent, copies)
                    errors = loop.run(subject.publish([messages[index] for index in chosen]))
                    failed = {}
                    for index, error in zip(chosen, errors, strict=True):
                        unsent.popleft()
                        if error is None:
                            self._note_published(subject)
                        elif isinstance(error, TooLarge):
                            refused[index] = str(error)
                        else:
                            failed[index] = error
                    if failed:
                        unsent.extendleft(reversed(failed))
                        raise failed[unsent[0]]
            return refused

        return finish

    def close(self) -> None:
        subject, self._subject = self._subject, None
        if subject is not None:
            loop.finish(subject.connection.release())

    def _current(self) -> Subject:
        """Connected, and knowing of a stream that has been made since the last batch."""
        if self._subject is None:
            self._subject = Subject(loop.run(Connection.acquire(self._servers)), self._name)
        loop.run(self._subject.find_stream())
        return self._subject

    def _note_published(self, subject: Subject) -> None:
        if not self._has_published and subject.stream is None:
            self._tell(
                f"No stream takes {self._name}, so a message is acked once the server has passed "
                "it to a subscriber. One that then dies or falls behind loses it."
            )
        self._has_published = True

    @contextmanager
    def _waiting_out_outages(self) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            is_first = self._needs_listener and not self._has_published
            if is_first and isinstance(error, NothingListens):
                raise
            raise BrokerUnavailable(str(error)) from error


def _round(unsent: deque[int], copies: Sequence[Copy]) -> list[int]:
    """The next to send together: no two of a key, since the later could be taken alone."""
    chosen, keys, size = list[int](), set[str](), 0
    for index in unsent:
        copy = copies[index]
        if copy.key in keys or size >= _ROUND_BYTES:
            break
        if copy.key is not None:
            keys.add(copy.key)
        chosen.append(index)
        size += len(copy.body)
    return chosen


def _message(subject: str, source: str, copy: Copy) -> tuple[bytes, Headers]:
    body = plain_bytes(copy.codec, copy.body)
    # A header that NATS cannot carry, or would act on, goes inside another.
    awkward = {name: text for name, text in copy.headers.items() if not wire.is_plain(name, text)}
    headers = {name: text for name, text in copy.headers.items() if name not in awkward}
    ours = {
        # With the subject, or a stream that takes two would drop a message's second copy.
        wire.ID: sha256(f"{subject} {copy.id}".encode()).hexdigest()[:32],
        wire.KEY: copy.key,
        wire.TIME: str(microseconds(copy.time)),
        wire.CODEC: copy.codec if body is None else None,
        wire.PRIORITY: str(copy.priority) if copy.priority else None,
        wire.TENANT: copy.tenant,
        wire.EXPIRES: str(microseconds(copy.expires)) if copy.expires else None,
        _SOURCE: source,
    }
    ours_given = {name: wire.quoted(text) for name, text in ours.items() if text}
    return copy.body if body is None else body, ours_given | headers | wire.pack(awkward)
