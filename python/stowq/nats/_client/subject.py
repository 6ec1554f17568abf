"""Publishing to a subject that is not stowq's: to its stream, or with none to its subscribers."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from nats.aio.msg import Msg

from stowq._errors import Error, TooLarge
from stowq.nats._client.connection import (
    Connection,
    Headers,
    Unreachable,
    header_bytes,
    status,
)
from stowq.nats._client.stream import SWITCHED_OFF, Json, Stream, code

_MAX_SUBJECT = 255
_TOKEN = re.compile(r"[^\s\x00-\x1f\x7f*>]+")


class NothingListens(Unreachable):
    """No stream and no subscriber took a message."""


def checked_subject(name: str) -> str:
    if len(name.encode()) > _MAX_SUBJECT or not all(map(_TOKEN.fullmatch, name.split("."))):
        raise ValueError(
            f"a subject is up to {_MAX_SUBJECT} bytes of words joined by dots, with no space, * or "
            f">, such as orders.new; not {name[:_MAX_SUBJECT]!r}"
        )
    return name


class Subject:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.name = name
        self.stream: Stream | None = None
        """Once it has one, only a stream confirms: a subscriber may be no more than a monitor."""

    async def find_stream(self) -> None:
        """Set `stream`, if a stream takes the subject."""
        connection = self.connection
        if self.stream is not None:
            return
        question = "$JS.API.STREAM.NAMES", json.dumps({"subject": self.name}).encode(), None
        [reply] = await connection.publish([question], _is_from_server_or(_is_names))
        # A subscriber to ">" keeps a server from saying that nobody answers.
        if (
            status(reply) == "503"
            if reply
            else connection.connected and not connection.has_jetstream
        ):
            return
        answer = _json(reply) if reply else {}
        if not answer or (code(answer) and code(answer) not in SWITCHED_OFF):
            raise Unreachable(
                f"JetStream at {connection.servers} does not say which stream takes {self.name}"
            )
        if names := answer.get("streams"):
            self.stream = Stream(connection, names[0])

    async def publish(self, messages: Sequence[tuple[bytes, Headers]]) -> list[Error | None]:
        """Send each once. For each, None if it is confirmed, and else what is in the way."""
        connection, outcomes = self.connection, dict[int, Error | None]()
        for index, (body, headers) in enumerate(messages):
            # The server would hang up.
            if (size := len(body) + header_bytes(headers)) > connection.max_payload:
                outcomes[index] = TooLarge(
                    f"it has {size:,} bytes with its headers, and {connection.servers} takes at "
                    f"most {connection.max_payload:,}"
                )
        if fitting := [index for index in range(len(messages)) if index not in outcomes]:
            requests = [(self.name, *messages[index]) for index in fitting]
            if (stream := self.stream) is not None:
                replies = await connection.publish(requests, _is_from_server_or(_is_receipt))
                errors = [self._error_of(stream, reply) for reply in replies]
            else:
                heard = await connection.broadcast(requests)
                errors = [None if each else self._nothing_listens() for each in heard]
            outcomes |= zip(fitting, errors, strict=True)
        return [outcomes[index] for index in range(len(messages))]

    def _error_of(self, stream: Stream, reply: Msg | None) -> Error | None:
        if reply is None or status(reply):
            where = f"the stream {stream.name} at {self.connection.servers}"
            return Unreachable(f"{where} does not confirm {self.name}")
        if "error" not in (answer := _json(reply)):
            return None
        kind = TooLarge if isinstance(stream.error(answer), TooLarge) else Unreachable
        return kind(f"the stream {stream.name} refused it: {answer['error'].get('description')}")

    def _nothing_listens(self) -> Error:
        return NothingListens(
            f"nothing listens to {self.name} at {self.connection.servers}: make a stream for it, "
            "or start a subscriber"
        )


def _is_from_server_or(is_answer: Callable[[Json], bool]) -> Callable[[Msg], bool]:
    """Any subscriber may reply too, and sooner."""
    return lambda reply: bool(status(reply)) or is_answer(_json(reply))


def _is_names(answer: Json) -> bool:
    return "streams" in answer or isinstance(answer.get("error"), dict)


def _is_receipt(answer: Json) -> bool:
    return "stream" in answer and ("seq" in answer or isinstance(answer.get("error"), dict))


def _json(reply: Msg) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(answer := json.loads(reply.data), dict):
            return answer
    return {}
