"""Changes to streams, relays and groups, under the catalog's lock, and retention. It all blocks.

Settings never name a queue or a group that does not exist: those are made before the settings are
saved, and removed after. `reconcile` and `purge` finish what a death in between has left.

Settings that were lost, or restored from an older copy, must cost no message. So a queue's longer
retention wins over theirs, and a relay's group that they do not know waits for a relay.
"""

import errno
import secrets
import shutil
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from stowq._errors import Error
from stowq._os import names
from stowq._os.files import is_busy, make_subfolder, remove, sync_path
from stowq._queue.queue import Queue
from stowq.streams._catalog import Catalog, Contents
from stowq.streams._settings import (
    BODY_HEADERS,
    MAX_RETENTION_HOURS,
    GroupSettings,
    RelaySettings,
    Replaced,
    Replays,
    ReplaySettings,
    Span,
    StreamSettings,
    is_replay_group,
    relay_number,
)
from stowq.streams._signatures import new_secret

T = TypeVar("T")
Fields = Mapping[str, Any]

# Every relay keeps connections and files open, and gets its own copy of each message.
MAX_RELAYS = 100
MAX_GROUPS = 100
QUEUE_FIELDS = {"retentionHours", "dedupWindowSeconds"}
"""The fields of a stream that are options of its queue too."""
# Each has a group, and its positions are in the settings.
MAX_REPLAYS = 50
# Each adds a signature to every delivery.
_MAX_OLD_SECRETS = 4
_SWEEPER = "_retention-"


class Conflict(Error):
    """The change does not fit what is there."""


def create_stream(catalog: Catalog, fields: Fields, *, retention_given: bool) -> StreamSettings:
    """A queue that is already in the stream's place is adopted with all that it keeps."""
    identity = {"uid": secrets.token_hex(8), "createdAt": datetime.now(UTC)}
    stream = msgspec.convert({**fields, **identity}, StreamSettings)
    with catalog.editing() as contents:
        _purge(catalog, contents)
        for name in (*contents.streams, *contents.deleted):
            # Some file systems do not tell cases apart.
            if name.lower() == stream.stream_id.lower():
                state = "is still being deleted" if name in contents.deleted else "exists already"
                raise Conflict(f"the stream {name!r} {state}")
        try:
            names.check("stream", path := catalog.queue_path(stream.stream_id))
        except ValueError as error:
            raise Conflict(str(error)) from None
        make_subfolder(path)
        with Queue(path) as queue:
            if not retention_given and _kept_hours(queue) > stream.retention_hours:
                hours = min(_kept_hours(queue), MAX_RETENTION_HOURS)
                stream = replace(stream, retention_hours=hours)
            queue.configure(keep=stream.retention, dedup_window=stream.dedup_window_seconds)
        _save(catalog, contents, stream)
    return stream


def change_stream(catalog: Catalog, stream_id: str, fields: Fields) -> StreamSettings:
    with catalog.editing() as contents:
        before = contents.stream(stream_id)
        stream = msgspec.convert({**msgspec.to_builtins(before), **fields}, StreamSettings)
        stream = _with_overlaps(before, stream, fields)
        for relay in stream.relays.values():
            _check_filter(stream, relay)
        if not QUEUE_FIELDS & fields.keys():
            _save(catalog, contents, stream)
            return stream
        with _open(catalog, stream) as queue:
            # In this order, no death leaves the queue with the longer retention of the two.
            if "retentionHours" in fields and _kept_hours(queue) > stream.retention_hours:
                queue.configure(keep=stream.retention)
            _save(catalog, contents, stream)
            _reconcile(catalog, contents, stream, queue)
    return stream


def _with_overlaps(before: StreamSettings, after: StreamSettings, fields: Fields) -> StreamSettings:
    """`after`, with the credentials of `before` that `overlapSeconds` keeps good."""
    seconds = fields.get("overlapSeconds")

    def kept(field: str, was: T | None, now: T | None, old: Replaced[T] | None) -> Any:
        # By itself, `overlapSeconds` moves the end of the overlaps that are under way.
        if field not in fields and (seconds is None or fields.keys() & {"ingestKey", "hmac"}):
            return old if old and old.is_good else None
        return _replaced(was, now, old, seconds)

    return replace(
        after,
        old_ingest_key=kept(
            "ingestKey", before.ingest_key, after.ingest_key, before.old_ingest_key
        ),
        old_hmac=kept("hmac", before.hmac, after.hmac, before.old_hmac),
    )


def _replaced(
    was: T | None, now: T | None, old: Replaced[T] | None, seconds: float | None
) -> Replaced[T] | None:
    """The credential that stays good for `seconds`, when `now` takes the place of `was`."""
    # A request that is sent twice must not take the new credential for the old one.
    if was is None or was == now:
        was = old.value if old and old.is_good else None
    if was is None or not seconds:
        return None
    return Replaced(was, datetime.now(UTC) + timedelta(seconds=seconds))


def delete_stream(catalog: Catalog, stream_id: str) -> None:
    """Its files stay until `purge` finds that every server has closed them."""
    with catalog.editing() as contents:
        contents.deleted[stream_id] = contents.stream(stream_id).uid
        del contents.streams[stream_id]
        catalog.save(contents)


def purge(catalog: Catalog) -> list[str]:
    """Remove the files of deleted streams. Returns the ids of those that are still open."""
    with catalog.editing() as contents:
        _purge(catalog, contents)
        catalog.refill_reserve()
        return list(contents.deleted)


def _purge(catalog: Catalog, contents: Contents) -> None:
    for stream_id, uid in list(contents.deleted.items()):
        # Each server that has the stream open holds this lock shared.
        if (open_lock := catalog.try_lock(uid, "open")) is None:
            continue
        try:
            if not _removed(path := catalog.queue_path(stream_id)):
                continue
            sync_path(path.parent)
            del contents.deleted[stream_id]
            catalog.save(contents)
            for transient in catalog.run.glob(f"{uid}.*"):
                remove(transient)
        finally:
            open_lock.release()


def _removed(path: Path) -> bool:
    """False if a command or a program that has the queue open made or deleted a file meanwhile."""
    try:
        shutil.rmtree(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY) and not is_busy(error):
            raise
    return not path.exists()


def add_relay(catalog: Catalog, stream_id: str, fields: Fields) -> RelaySettings:
    with catalog.editing() as contents:
        stream = contents.stream(stream_id)
        if len(stream.relays) >= MAX_RELAYS:
            raise Conflict(f"the stream {stream_id!r} has {MAX_RELAYS} relays, which is the limit")
        with _open(catalog, stream) as queue:
            stream = _reconcile(catalog, contents, stream, queue)
            # Groups of relays whose settings were lost: the new relay goes on with the first.
            waiting = [n for n in _relay_groups(queue).values() if n > stream.relays_added]
            number = min(waiting, default=stream.relays_added + 1)
            chosen = {
                "configId": number,
                "start": fields["start"] or ("earliest" if number == 1 else "latest"),
                "signingSecret": fields["signingSecret"] or new_secret(),
            }
            relay = msgspec.convert({**fields, **chosen}, RelaySettings)
            _check_filter(stream, relay)
            start: int | Literal["latest"] = "latest"
            if relay.start == "earliest":
                start = first_kept(queue, stream.retention)
            if not waiting:
                queue.add_group(relay.group, start=start)
            elif fields["start"]:
                queue.seek(start, group=relay.group)
        relays = stream.relays | {number: relay}
        _save(catalog, contents, replace(stream, relays=relays, relays_added=number))
    return relay


def change_relay(catalog: Catalog, stream_id: str, config_id: int, fields: Fields) -> RelaySettings:
    """With `overlapSeconds` among `fields`, the secret that is replaced signs for so long too."""
    with catalog.editing() as contents:
        stream = contents.stream(stream_id)
        before = stream.relay(config_id)
        relay = msgspec.convert({**msgspec.to_builtins(before), **fields}, RelaySettings)
        _check_filter(stream, relay)
        if relay.signing_secret != before.signing_secret or "overlapSeconds" in fields:
            old = _old_signing_secrets(before, relay.signing_secret, fields.get("overlapSeconds"))
            relay = replace(relay, old_signing_secrets=old)
        if msgspec.json.encode(relay) != msgspec.json.encode(before):  # In Python, True equals 1.
            relay = replace(relay, revision=before.revision + 1)
        _save_relay(catalog, contents, stream, relay)
    return relay


def _old_signing_secrets(
    before: RelaySettings, secret: str, overlap: float | None
) -> tuple[Replaced[str], ...]:
    end = datetime.now(UTC) + timedelta(seconds=overlap or 0)
    known = (Replaced(before.signing_secret, end), *before.old_signing_secrets)
    lasting = [Replaced(old.value, min(old.until, end)) for old in known if old.value != secret]
    return tuple(old for old in lasting if overlap and old.is_good)[:_MAX_OLD_SECRETS]


def restart_relay(catalog: Catalog, stream_id: str, config_id: int) -> RelaySettings:
    """Have its leader, in whichever process, forget what it knows of the endpoint."""
    with catalog.editing() as contents:
        stream = contents.stream(stream_id)
        relay = stream.relay(config_id)
        relay = replace(relay, revision=relay.revision + 1)
        _save_relay(catalog, contents, stream, relay)
    return relay


def add_replay(catalog: Catalog, stream_id: str, config_id: int, chosen: list[Span]) -> int:
    """Returns how many messages are kept in the spans that are `chosen`."""
    with catalog.editing() as contents, _open(catalog, contents.stream(stream_id)) as queue:
        stream = _reconcile(catalog, contents, contents.stream(stream_id), queue)
        relay = stream.relay(config_id)
        if len(relay.replays.waiting) >= MAX_REPLAYS:
            raise Conflict(
                f"{relay.label} has {MAX_REPLAYS} replays waiting, which is the limit; wait for "
                "them, or cancel them with DELETE"
            )
        first, latest = first_kept(queue, stream.retention), queue._inner.locate("latest")
        kept = [(max(start, first), min(end, latest)) for start, end in chosen]
        counts = {span: queue._inner.count(*span) for span in kept if span[0] < span[1]}
        if not (spans := tuple(span for span, count in counts.items() if count)):
            return 0
        added = relay.replays.added + 1
        replay = ReplaySettings(f"{relay.group}-replay-{added}", spans, sum(counts.values()))
        queue.add_group(replay.group, start=spans[0][0])
        replays = replace(relay.replays, waiting=(*relay.replays.waiting, replay), added=added)
        _save_relay(catalog, contents, stream, replace(relay, replays=replays))
    return replay.count


def end_replays(catalog: Catalog, stream_id: str, config_id: int, groups: Collection[str]) -> None:
    with catalog.editing() as contents, _open(catalog, contents.stream(stream_id)) as queue:
        stream = contents.stream(stream_id)
        relay = stream.relay(config_id)
        relay = replace(relay, replays=_without(relay.replays, groups, queue))
        _save_relay(catalog, contents, stream, relay)
        _reconcile(catalog, contents, contents.stream(stream_id), queue)


def _without(replays: Replays, groups: Collection[str], queue: Queue[Any]) -> Replays:
    """What the replays with `groups` have counted stays."""
    ended = {each.group for each in replays.waiting}.intersection(groups, queue.groups)
    counts = [queue.stats(group) for group in ended]
    return replace(
        replays,
        waiting=tuple(each for each in replays.waiting if each.group not in groups),
        relayed=replays.relayed + sum(each.acked for each in counts),
        failed=replays.failed + sum(each.dead_lettered for each in counts),
    )


def _stray_replays(stream: StreamSettings, queue: Queue[Any]) -> set[str]:
    wanted = {each.group for relay in stream.relays.values() for each in relay.replays.waiting}
    return set(filter(is_replay_group, queue.groups)) - wanted


def _save_relay(
    catalog: Catalog, contents: Contents, stream: StreamSettings, relay: RelaySettings
) -> None:
    _save(catalog, contents, replace(stream, relays=stream.relays | {relay.config_id: relay}))


def _check_filter(stream: StreamSettings, relay: RelaySettings) -> None:
    """A filter on a header that is not kept would silently pick nothing."""
    for name in relay.filter.headers if relay.filter else ():
        if name.lower() not in (*BODY_HEADERS, *stream.keep_headers):
            raise Conflict(
                f"the filter of {relay.label} needs the header {name}, which the stream's "
                "keepHeaders must name"
            )


def delete_relay(catalog: Catalog, stream_id: str, config_id: int) -> None:
    with catalog.editing() as contents:
        stream = contents.stream(stream_id)
        group = stream.relay(config_id).group
        with _open(catalog, stream) as queue:
            stream = _reconcile(catalog, contents, stream, queue)
            counts = queue.stats(group)
            replays = _without(stream.relay(config_id).replays, queue.groups, queue)
            stream = replace(
                stream,
                relays={each: relay for each, relay in stream.relays.items() if each != config_id},
                past_relayed=stream.past_relayed + counts.acked + replays.relayed,
                past_failed=stream.past_failed + counts.dead_lettered + replays.failed,
            )
            _save(catalog, contents, stream)
            for each in (group, *_stray_replays(stream, queue)):
                queue.remove_group(each)


def add_group(catalog: Catalog, stream_id: str, fields: Fields) -> GroupSettings:
    """A group of that name which the queue has already is adopted, with its progress."""
    name = fields["name"]
    identity = {"group": name, "receiptSecret": secrets.token_hex(32)}
    group = msgspec.convert({**fields, **identity}, GroupSettings)
    with catalog.editing() as contents:
        stream = contents.stream(stream_id)
        if name in stream.groups:
            raise Conflict(f"the stream {stream_id!r} has a group {name!r} already")
        if len(stream.groups) >= MAX_GROUPS:
            raise Conflict(f"the stream {stream_id!r} has {MAX_GROUPS} groups, which is the limit")
        with _open(catalog, stream) as queue:
            stream = _reconcile(catalog, contents, stream, queue)
            if name not in queue.groups:
                _save(catalog, contents, replace(stream, unwanted_groups=(name,)))
                if group.start == "earliest":
                    queue.add_group(name, start=first_kept(queue, stream.retention))
                else:
                    queue.add_group(name, start="latest")
        _save(catalog, contents, replace(stream, groups=stream.groups | {name: group}))
    return group


def change_group(catalog: Catalog, stream_id: str, name: str, fields: Fields) -> GroupSettings:
    with catalog.editing() as contents:
        stream = contents.stream(stream_id)
        before = stream.pull_group(name)
        group = msgspec.convert({**msgspec.to_builtins(before), **fields}, GroupSettings)
        if fields.keys() & {"consumeKey", "overlapSeconds"}:
            keys = before.consume_key, group.consume_key, before.old_consume_key
            group = replace(group, old_consume_key=_replaced(*keys, fields.get("overlapSeconds")))
        _save(catalog, contents, replace(stream, groups=stream.groups | {name: group}))
    return group


def delete_group(catalog: Catalog, stream_id: str, name: str) -> None:
    with catalog.editing() as contents:
        stream = contents.stream(stream_id)
        stream.pull_group(name)
        with _open(catalog, stream) as queue:
            stream = replace(
                stream,
                groups={each: group for each, group in stream.groups.items() if each != name},
                unwanted_groups=(*stream.unwanted_groups, name),
            )
            _save(catalog, contents, stream)
            _reconcile(catalog, contents, stream, queue)


def reconcile(catalog: Catalog, known: StreamSettings, queue: Queue[Any]) -> None:
    """Make `queue` agree with the stream's settings. `known` may be out of date."""
    with catalog.editing() as contents:
        if contents.has(known):
            _reconcile(catalog, contents, contents.stream(known.stream_id), queue)


def agrees(stream: StreamSettings, queue: Queue[Any]) -> bool:
    """Whether `reconcile` would find nothing to do. This needs no lock of the catalog."""
    if _stray_replays(stream, queue):
        return False
    if stream.unwanted_groups or stream.groups.keys() - queue.groups:
        return False
    wanted = {relay.group for relay in stream.relays.values()}
    return (
        _relay_groups(queue).keys() == wanted and _keeps(queue, stream) and _dedups(queue, stream)
    )


def _relay_groups(queue: Queue[Any]) -> dict[str, int]:
    return {group: n for group in queue.groups if (n := relay_number(group)) is not None}


def _keeps(queue: Queue[Any], stream: StreamSettings) -> bool:
    return bool((queue.options["keep"] or 0) == stream.retention.total_seconds())


def _dedups(queue: Queue[Any], stream: StreamSettings) -> bool:
    return bool(queue.options["dedup_window"] == stream.dedup_window_seconds)


def _kept_hours(queue: Queue[Any]) -> float:
    return float(queue.options["keep"] or 0) / 3600


def _reconcile(
    catalog: Catalog, contents: Contents, stream: StreamSettings, queue: Queue[Any]
) -> StreamSettings:
    """Make `queue` and `stream` agree, and return the settings that then hold."""
    for group in _stray_replays(stream, queue):
        queue.remove_group(group)
    stream = _reconcile_pull_groups(catalog, contents, stream, queue)
    present = _relay_groups(queue)
    wanted = {relay.group for relay in stream.relays.values()}
    for group in wanted - present.keys():
        queue.add_group(group)
    for group in present.keys() - wanted:
        if present[group] <= stream.relays_added or not _was_used(queue, group):
            queue.remove_group(group)
    if not _keeps(queue, stream):
        # More than any stream can have is from a repair that found no options.
        if stream.retention_hours < _kept_hours(queue) <= MAX_RETENTION_HOURS:
            stream = replace(stream, retention_hours=_kept_hours(queue))
            _save(catalog, contents, stream)
        queue.configure(keep=stream.retention)
    if not _dedups(queue, stream):
        queue.configure(dedup_window=stream.dedup_window_seconds)
    return stream


def _reconcile_pull_groups(
    catalog: Catalog, contents: Contents, stream: StreamSettings, queue: Queue[Any]
) -> StreamSettings:
    for name in stream.groups.keys() - queue.groups:
        queue.add_group(name)
    if stream.unwanted_groups:
        for name in set(stream.unwanted_groups).intersection(queue.groups):
            queue.remove_group(name)
        _save(catalog, contents, stream := replace(stream, unwanted_groups=()))
    return stream


def _was_used(queue: Queue[Any], group: str) -> bool:
    """False for the group of a relay whose adding was cut short."""
    stats = queue.stats(group)
    return any((stats.acked, stats.dead_lettered, stats.delayed, stats.in_flight, stats.paused))


def _open(catalog: Catalog, stream: StreamSettings) -> Queue[Any]:
    return Queue(catalog.queue_path(stream.stream_id), create=False)


def _save(catalog: Catalog, contents: Contents, stream: StreamSettings) -> None:
    contents.streams[stream.stream_id] = stream
    catalog.save(contents)


def _consumer_groups(queue: Queue[Any]) -> list[str]:
    """The groups of relays, of workers and of other programs."""
    return [name for name in queue.groups if not name.startswith(_SWEEPER)]


def first_kept(queue: Queue[Any], retention: timedelta) -> int:
    """Where the stream starts. Files go whole, so expired messages may be stored before that."""
    floors = [queue._inner.backlog(group)[0] for group in _consumer_groups(queue)]
    return min([queue._inner.locate(datetime.now(UTC) - retention), *floors])


def apply_retention(queue: Queue[Any]) -> None:
    """Delete the files that hold only what has expired."""
    # The queue's own retention, since this process's settings may be out of date.
    start = first_kept(queue, timedelta(hours=_kept_hours(queue)))
    if not queue._inner.count(0, start):
        return
    if _consumer_groups(queue):
        queue.sync()
        return
    # `keep` expires settled messages, and with no group none is ever settled: a passing group does
    # that. Not `max_age`, which would also drop the backlog of a group that appears later.
    sweeper = _SWEEPER + secrets.token_hex(4)
    queue._inner.add_private_group(sweeper, start)
    try:
        queue.sync()
    finally:
        queue.remove_group(sweeper)
