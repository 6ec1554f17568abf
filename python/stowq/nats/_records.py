"""`_backend.tasks.Records` in a key-value bucket.

A subject holds the hashes of a key's texts, and the texts themselves stand before the body. The
server deletes on no condition, so a delete is a conditional write of a tombstone, which is then
removed. One that a crash leaves behind reads as absent, and its own review removes it.
"""

import asyncio
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from hashlib import sha256
from math import inf
from struct import Struct
from time import time
from typing import TypeVar
from weakref import WeakKeyDictionary

from stowq._backend.tasks import ABSENT, Change, Entry, Key
from stowq._errors import TooLarge
from stowq.nats._client import loop
from stowq.nats._client.bucket import Bucket, Write
from stowq.nats._client.pulls import pages
from stowq.nats._client.stream import Stored

T = TypeVar("T")

_REVIEW = "Stowq-Review"
_OPERATION = "KV-Operation"
_LENGTHS = Struct("<II")
_HEADER_BYTES = 256
_TOMBSTONE_LIFE = 60
# How many keys are in hand at once, which bounds the memory that their bodies take.
_PART = 1000
# An older server goes through all its keys for each listing, so for more owners one is cheaper.
_FIRST_WITH_INDEX = (2, 11)
_FEW_OWNERS = 16
_SLOT_SECONDS = 64


class Records:
    """`open_bucket` gives this process's bucket."""

    def __init__(self, open_bucket: Callable[[], Bucket]) -> None:
        self._bucket = open_bucket
        self._reviews: WeakKeyDictionary[Bucket, _Reviews] = WeakKeyDictionary()

    def read(self, keys: Sequence[Key], *, head: int | None = None) -> list[Entry | None]:
        entries: list[Entry | None] = []
        for part in _parts(keys):
            found = loop.run(self._bucket().read_many(list(map(_name, part))))
            entries += [_entry(each, head) if each and _is_live(each) else None for each in found]
        return entries

    def write(self, changes: Sequence[Change], *, use_reserve: bool = True) -> list[int | None]:
        bucket, writes = self._bucket(), list(map(_write, changes))
        room = bucket.connection.max_payload - _HEADER_BYTES
        if (size := max((len(each.body) for each in writes), default=0)) > room:
            raise TooLarge(
                f"{size:,} bytes do not fit in {bucket.stream}: the server's max_payload leaves "
                f"room for {room:,}"
            )
        return [revision for part in _parts(writes) for revision in loop.run(_apply(bucket, part))]

    def under(self, kind: str, owners: Sequence[str]) -> list[Entry]:
        parts = _parts(list(dict.fromkeys(owners)))
        return [entry for part in parts for entry in loop.run(_under(self._bucket(), kind, part))]

    def scan(self, kind: str, after: int, limit: int) -> list[Entry]:
        bucket = self._bucket()
        return list(map(_entry, loop.run(first_after(bucket, f"{kind}.>", after, limit))))

    def due(self, now: float) -> Iterator[Sequence[Entry]]:
        bucket = self._bucket()
        reviews = self._reviews.setdefault(bucket, _Reviews())
        for part in _parts(loop.run(reviews.due(bucket, now))):
            if entries := loop.run(reviews.read(bucket, part)):
                yield entries


class _Reviews:
    """One process's index of the reviews, which follows the bucket's writes: 16 bytes for each.

    It never hears that a record was replaced, and finds that out when the review has come.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._next = 1
        self._later: defaultdict[int, array[float]] = defaultdict(lambda: array("d"))
        """By slot of time, each review's time and then its revision."""
        self._near: dict[int, float] = {}
        """By revision, the reviews of the slots that have begun."""

    async def due(self, bucket: Bucket, now: float) -> list[int]:
        """The revisions whose review has come, some of which may be gone."""
        async with self._lock:
            async for page in pages(bucket.stream, f"{bucket.prefix}>", self._next, bodies=False):
                for stored in page:
                    if _REVIEW in stored.headers:
                        review = float(stored.headers[_REVIEW])
                        self._later[int(review // _SLOT_SECONDS)].extend((review, stored.seq))
                self._next = page[-1].seq + 1
        for slot in [each for each in self._later if each * _SLOT_SECONDS <= now]:
            pairs = self._later.pop(slot)
            self._near.update(zip(map(int, pairs[1::2]), pairs[::2], strict=True))
        return sorted(revision for revision, review in self._near.items() if review <= now)

    async def read(self, bucket: Bucket, revisions: Sequence[int]) -> list[Entry]:
        found = await bucket.stream.find([{"seq": revision} for revision in revisions])
        for revision, stored in zip(revisions, found, strict=True):
            if stored is None:
                self._near.pop(revision, None)
        await bucket.stream.delete([each.seq for each in found if each and not _is_live(each)])
        return [_entry(each) for each in found if each and _is_live(each)]


async def first_after(bucket: Bucket, keys: str, revision: int, limit: int) -> list[Stored]:
    """Up to `limit` live entries that match `keys` and are newer than `revision`, oldest first."""
    found: list[Stored] = []
    async with aclosing(pages(bucket.stream, bucket.prefix + keys, revision + 1)) as scan:
        async for page in scan:
            found += filter(_is_live, page)
            if len(found) >= limit:
                break
    return found[:limit]


async def _apply(bucket: Bucket, writes: Sequence[Write]) -> list[int | None]:
    revisions = await bucket.write_many(writes)
    # To the server a key with a tombstone is not absent.
    doubtful = {n: ABSENT for n, w in enumerate(writes) if w.over == ABSENT and not revisions[n]}
    while doubtful:
        found = await bucket.read_many([writes[n].key for n in doubtful])
        doubtful = {
            n: stored.seq if stored else ABSENT
            for n, stored in zip(doubtful, found, strict=True)
            if stored is None or not _is_live(stored)
        }
        again = [writes[n]._replace(over=over) for n, over in doubtful.items()]
        for n, revision in zip(doubtful, await bucket.write_many(again), strict=True):
            revisions[n] = revision
        doubtful = {n: over for n, over in doubtful.items() if not revisions[n]}
    # Only a tombstone has no body.
    tombstones = {n: at for n, at in enumerate(revisions) if at and not writes[n].body}
    await bucket.stream.delete(list(tombstones.values()))
    return [ABSENT if n in tombstones else revision for n, revision in enumerate(revisions)]


async def _under(bucket: Bucket, kind: str, owners: Sequence[str]) -> list[Entry]:
    """A read by wildcard searches a whole file of the server's, so the keys are listed first."""
    tokens = set(map(token, owners))
    is_one_by_one = bucket.connection.version >= _FIRST_WITH_INDEX or len(tokens) < _FEW_OWNERS
    patterns = [f"{kind}.{each}.*" for each in tokens] if is_one_by_one else [f"{kind}.>"]
    keys = [key for key in await _keys(bucket, patterns) if key.split(".")[1] in tokens]
    return [_entry(each) for each in await bucket.read_many(keys) if each and _is_live(each)]


async def _keys(bucket: Bucket, patterns: Sequence[str]) -> set[str]:
    stream, subjects = bucket.stream, set[str]()
    filters = [bucket.prefix + each for each in patterns]
    requests = [stream.api_request("STREAM.INFO", {"subjects_filter": each}) for each in filters]
    for wanted, answer in zip(filters, await stream.calls(requests), strict=True):
        subjects.update(listed := answer["state"].get("subjects", {}))
        # Paging by offset would skip keys when others are deleted meanwhile.
        if answer.get("total", 0) > len(listed):
            async for page in pages(stream, wanted, bodies=False):
                subjects.update(each.subject for each in page)
    return {subject.removeprefix(bucket.prefix) for subject in subjects}


def token(text: str) -> str:
    """Any text as a part of a key."""
    return sha256(_encoded(text)).hexdigest()[:32]


def _name(key: Key) -> str:
    kind, owner, item = key
    return f"{kind}.{token(owner)}.{token(item)}"


def _write(change: Change) -> Write:
    key, body, over, review = change
    if body is None:
        tombstone = {_OPERATION: "DEL", _REVIEW: repr(time() + _TOMBSTONE_LIFE)}
        return Write(_name(key), b"", over, tombstone)
    owner, item = _encoded(key[1]), _encoded(key[2])
    headers = None if review is None or review == inf else {_REVIEW: repr(max(review, 0.0))}
    return Write(
        _name(key), _LENGTHS.pack(len(owner), len(item)) + owner + item + body, over, headers
    )


def _entry(stored: Stored, head: int | None = None) -> Entry:
    owner_bytes, item_bytes = _LENGTHS.unpack_from(stored.body)
    middle = _LENGTHS.size + owner_bytes
    start = middle + item_bytes
    owner = stored.body[_LENGTHS.size : middle].decode(errors="surrogatepass")
    item = stored.body[middle:start].decode(errors="surrogatepass")
    body = stored.body[start : None if head is None else start + head]
    return Entry((stored.subject.split(".")[-3], owner, item), body, stored.seq)


def _is_live(stored: Stored) -> bool:
    return _OPERATION not in stored.headers


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _parts(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _PART] for start in range(0, len(items), _PART))
