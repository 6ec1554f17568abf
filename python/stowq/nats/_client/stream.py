"""JetStream's API for one stream, within the limits that an operator has set on the server."""

import json
import re
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias, cast

import msgspec
from nats.aio.client import Client, ServerVersion
from nats.aio.msg import Msg
from nats.js import JetStreamManager

from stowq._backend.front.arguments import microseconds
from stowq._errors import DiskFull, Error, NotFound, TooLarge, Unsupported
from stowq.nats._client.connection import RETRY_SECONDS, Connection, Request, ServerError, status
from stowq.nats._client.loop import log

Json: TypeAlias = dict[str, Any]

NANOSECONDS = 1_000_000_000

# JetStream's error codes.
NO_CONSUMER = 10014
NO_STREAM = 10059
WRONG_SEQUENCE = 10071
_NO_MESSAGE = 10037
_NAME_IN_USE = 10058
_INVALID_CONFIG = 10052
_MAX_BYTES_REQUIRED = 10113
_NOT_DELETED = (10043, 10057)
SWITCHED_OFF = (10039, 10076)
_TOO_FEW_SERVERS = (10005, 10023, 10074)
_NO_ROOM = (10002, 10023, 10047, 10077)
_TOO_LARGE = (10054, 10097)

_OLDEST_SERVER = (2, 9)
_DEFAULT_REPLICAS = (3, 2, 1)

# A stream's `max_bytes` is reserved in full. So each takes a share of what is still free, which
# leaves room for the next, however many there are.
_SHARE = 16
_LARGEST_RESERVATION = 1 << 30
# For an account with no limit of its own, which cannot learn how much its servers have.
_BLIND_RESERVATION = 256 << 20
_SMALLEST_RESERVATION = 1 << 20

_UNITS = {"h": 3600e9, "ms": 1e6, "m": 60e9, "s": 1e9}
_WINDOW = re.compile(r"duplicates window .* server limit of (\S+)")
_PULL = re.compile(r"Exceeded MaxRequest(Batch|Expires|MaxBytes) of (\S+)")
_PULL_FIELDS = {"Batch": "batch", "Expires": "expires", "MaxBytes": "max_bytes"}


class Stored(msgspec.Struct):
    """A message in a stream. `time` is in microseconds, by the server's clock."""

    seq: int
    subject: str
    headers: dict[str, str]
    body: bytes
    time: int


class Span(NamedTuple):
    """The sequences from `first` to just before `end` are stored."""

    first: int
    end: int
    size: int


def code(answer: Json) -> int:
    """The answer's error code, or 0."""
    return int(answer["error"].get("err_code", -1)) if "error" in answer else 0


@contextmanager
def allowing(*codes: int) -> Iterator[None]:
    """Suppress JetStream's errors with these codes."""
    try:
        yield
    except ServerError as error:
        if error.code not in codes:
            raise


async def require_jetstream(connection: Connection) -> None:
    if connection.version < _OLDEST_SERVER:
        raise Unsupported(
            f"{connection.servers} is older than NATS 2.9, the first that stowq can use"
        )
    [reply] = await connection.request_once([("$JS.API.INFO", b"", None)])
    if reply and (status(reply) == "503" or code(json.loads(reply.data)) in SWITCHED_OFF):
        raise Unsupported(
            f"JetStream is switched off at {connection.servers}: start the server with "
            "--jetstream, and enable it for this account"
        )


class Stream:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.name = name
        # The manager needs only `request` and `connected_server_version` of a client.
        self.api = JetStreamManager(cast(Client, self))
        """nats-py's calls, which through `request` are retried and raise stowq's errors."""
        self.pull_limits: dict[str, int] = {}
        """The most that a pull may ask for, by field, as far as the server has said."""

    def __str__(self) -> str:
        return f"{self.connection.servers}, stream {self.name}"

    @property
    def connected_server_version(self) -> ServerVersion:
        return ServerVersion("{}.{}.0".format(*self.connection.version))

    async def request(self, subject: str, body: bytes, timeout: float) -> Msg:
        [reply] = await self.connection.request([(subject, body, None)], RETRY_SECONDS)
        if b'"error":{' in reply.data and code(answer := json.loads(reply.data)):
            raise self.error(answer)
        return reply

    def api_request(self, verb: str, body: Json | None = None, consumer: str = "") -> Request:
        subject = f"$JS.API.{verb}.{self.name}{consumer and '.'}{consumer}"
        return subject, b"" if body is None else json.dumps(body).encode(), None

    async def calls(self, requests: Sequence[Request], allow: Sequence[int] = ()) -> list[Json]:
        """The answers. An error is raised unless its code is in `allow`."""
        replies = await self.connection.request(requests, RETRY_SECONDS)
        answers = [json.loads(each.data) for each in replies]
        for answer in answers:
            if "error" in answer and code(answer) not in allow:
                raise self.error(answer)
        return answers

    async def call(self, verb: str) -> Json:
        return (await self.calls([self.api_request(verb)]))[0]

    async def try_call(self, verb: str, body: Json | None = None, consumer: str = "") -> Json:
        """Ask once. The answer may be an error, and is empty if none came."""
        [reply] = await self.connection.request_once([self.api_request(verb, body, consumer)])
        return json.loads(reply.data) if reply and reply.data else {}

    def error(self, answer: Json) -> Error:
        """stowq's error for an answer that is one of JetStream's."""
        text = f"{self}: {answer['error'].get('description')}"
        if code(answer) == NO_STREAM:
            return NotFound(f"{text}; it has been deleted")
        if "maximum bytes exceeded" in text:
            return DiskFull(
                f"{text}; raise that stream's max_bytes on the server, or settle messages"
            )
        if code(answer) in _NO_ROOM:
            return DiskFull(f"{text}; give JetStream more room, or settle messages")
        if code(answer) in _TOO_LARGE:
            return TooLarge(text)
        error = ServerError(text)
        error.code = code(answer)
        return error

    async def open(self, new: Json | None, replicas: int | None) -> Json | None:
        """Its configuration. A missing stream is made from `new`, or without that gives None."""
        [answer] = await self.calls([self.api_request("STREAM.INFO")], [NO_STREAM])
        return answer.get("config") or (new and await self._create(new, replicas))

    async def _create(self, config: Json, replicas: int | None) -> Json:
        """Make the stream, and return its configuration, which is another's if they were first."""
        servers = self.connection.servers
        for count in [replicas] if replicas else _DEFAULT_REPLICAS:
            wanted = {"name": self.name, "storage": "file", "num_replicas": count, **config}
            answer = await self._define("STREAM.CREATE", wanted)
            if code(answer) == _MAX_BYTES_REQUIRED:
                answer = await self._create_reserved(wanted, count)
            if code(answer) in (0, _NAME_IN_USE):
                made: Json = answer.get("config") or (await self.call("STREAM.INFO"))["config"]
                if not replicas and count < 3 and answer.get("cluster", {}).get("name"):
                    log.warning("%s has room for only %d replicas of %s", servers, count, self.name)
                return made
            if count == 1 or code(answer) not in _TOO_FEW_SERVERS:
                raise self.error(answer)
        why = answer["error"]["description"]
        raise Unsupported(f"{servers} cannot keep {replicas} replicas: {why}")

    async def update(self, **changes: object) -> Json:
        """The configuration afterwards."""
        answer = await self.call("STREAM.INFO")
        if answer["config"] | changes != answer["config"]:
            fit = "duplicate_window" in changes
            answer = await self._define("STREAM.UPDATE", answer["config"] | changes, fit=fit)
        if code(answer):
            raise self.error(answer)
        return dict(answer["config"])

    async def _define(self, verb: str, config: Json, *, fit: bool = True) -> Json:
        """The answer, even an error. `fit` cuts the duplicate window to the server's limit."""
        [reply] = await self.connection.request([self.api_request(verb, config)], RETRY_SECONDS)
        answer: Json = json.loads(reply.data)
        if fit and code(answer) == _INVALID_CONFIG:
            limit = _WINDOW.search(answer["error"]["description"])
            if limit and 0 < (longest := _nanoseconds(limit[1])) < config["duplicate_window"]:
                return await self._define(verb, config | {"duplicate_window": longest})
        return answer

    async def _create_reserved(self, config: Json, replicas: int) -> Json:
        size = await self._reservation(replicas)
        while True:
            # At its limit a stream must refuse a write, and not delete what it has.
            limited = config | {"max_bytes": size, "discard": "new"}
            answer = await self._define("STREAM.CREATE", limited)
            # An account's limit may be more than its servers have.
            size //= _SHARE
            lacks_room = code(answer) in (*_NO_ROOM, *_TOO_FEW_SERVERS)
            if not lacks_room or size < _SMALLEST_RESERVATION:
                return answer

    async def _reservation(self, replicas: int) -> int:
        """The `max_bytes` for a new stream, in an account that demands one."""
        usage, copies = await self._usage(replicas)
        limits, size = usage.get("limits", {}), _BLIND_RESERVATION
        if (total := limits.get("max_storage", -1)) > 0:
            # A 2.9 server does not say what is reserved, so each stream is taken to have its share.
            assumed = total - round(total * (1 - 1 / _SHARE) ** usage.get("streams", 0))
            free = total - max(usage.get("reserved_storage", assumed), usage.get("storage", 0))
            size = min(max(free // _SHARE // copies, _SMALLEST_RESERVATION), _LARGEST_RESERVATION)
        largest: int = limits.get("storage_max_stream_bytes", -1)
        return min(size, largest) if largest > 0 else size

    async def free_bytes(self, replicas: int) -> int | None:
        """How much more the account may store in a stream. None if it has no limit."""
        usage, copies = await self._usage(replicas)
        total: int = usage.get("limits", {}).get("max_storage", -1)
        return int(total - usage.get("storage", 0)) // copies if total > 0 else None

    async def _usage(self, replicas: int) -> tuple[Json, int]:
        """The account's limits and usage, and how many times a stored byte counts in them."""
        [reply] = await self.connection.request([("$JS.API.INFO", b"", None)], RETRY_SECONDS)
        account = json.loads(reply.data)
        # A tier's limit already allows for its replicas.
        tier = account.get("tiers", {}).get(f"R{replicas}")
        return (tier, 1) if tier else (account, replicas)

    async def span(self) -> Span:
        state = (await self.api.stream_info(self.name)).state
        end = state.last_seq + 1
        return Span(state.first_seq if state.messages else end, end, state.bytes)

    async def find(self, queries: Sequence[Json]) -> list[Stored | None]:
        """Messages from the leader, which unlike a replica has every confirmed write."""
        requests = [self.api_request("STREAM.MSG.GET", query) for query in queries]
        return [_stored(each.get("message")) for each in await self.calls(requests, [_NO_MESSAGE])]

    async def get(self, seq: int) -> Stored | None:
        return (await self.find([{"seq": seq}]))[0] if seq > 0 else None

    async def delete(self, sequences: Sequence[int]) -> None:
        requests = [
            self.api_request("STREAM.MSG.DELETE", {"seq": seq, "no_erase": True})
            for seq in sequences
        ]
        await self.calls(requests, [*_NOT_DELETED, _NO_MESSAGE])

    async def purge_below(self, seq: int) -> None:
        # To the server, 0 and 1 both mean everything.
        if seq > 1:
            await self.api.purge_stream(self.name, seq=seq)

    async def first_since(self, time: int, span: Span) -> int:
        """The first sequence stored at `time` or later. The stream must have no gaps."""
        low, high = span.first, span.end
        while low < high:
            middle = (low + high) // 2
            stored = await self.get(middle)
            if stored and stored.time >= time:
                high = middle
            else:
                low = middle + 1
        return low


def _stored(message: Json | None) -> Stored | None:
    if message is None:
        return None
    lines = b64decode(message.get("hdrs", "")).decode(errors="replace").split("\r\n")[1:]
    pairs = (line.partition(":") for line in lines if line)
    headers = {name: value.strip() for name, _, value in pairs}
    time = microseconds(datetime.fromisoformat(message["time"]))
    body = b64decode(message.get("data", ""))
    return Stored(message["seq"], message["subject"], headers, body, time)


def pull_limit(description: str) -> dict[str, int]:
    """The field of a pull and its largest value, if that is why the pull was refused."""
    if not (found := _PULL.search(description)):
        return {}
    field = _PULL_FIELDS[found[1]]
    return {field: _nanoseconds(found[2]) if field == "expires" else int(found[2])}


def _nanoseconds(duration: str) -> int:
    """From Go's form, such as "1m30s"."""
    parts = re.findall(r"([\d.]+)(h|ms|m|s)", duration)
    return round(sum(float(number) * _UNITS[unit] for number, unit in parts))
