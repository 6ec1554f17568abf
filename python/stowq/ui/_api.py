"""What the page may ask and do. Only `tenants` reads more than a bounded part of a queue.

Each function in `VIEWS` and `ACTIONS` is served under its own name, and the type of its `asked`
says what the request holds. An action returns how many things it changed.
"""

import time
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from itertools import islice
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException

from stowq._admin import dead, selection
from stowq._admin.browse import ALL_HOLDINGS, in_states, skip_damage
from stowq._admin.payloads import editable_text, for_people, preview
from stowq._admin.stats import Key, group_stats, read_stats, totals, worker_counts
from stowq._admin.store import Group, Store
from stowq._backend.location import remote
from stowq._backend.queue import Record
from stowq._errors import Corrupt, NotFound
from stowq._reports import Holding
from stowq.ui._history import History
from stowq.ui._text import MOST_EDITED, block, last_failures, line, pairs, term

_MOST_DEAD_READ = 10_000
_MOST_CAUSES = 50
_MOST_HOLDINGS = 200
_MOST_TENANTS = 100
_SAMPLES = 5
_PAGE = 50
_PREVIEW = 200

Position: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Scope(Struct, kw_only=True, forbid_unknown_fields=True):
    """It narrows a request as --queue and --group do."""

    queue: str | None = None
    group: str | None = None


class Since(Scope, kw_only=True):
    after: float = 0


class Page(Scope, kw_only=True):
    state: Literal["ready", "delayed", "held", "dead", "stored"] = "ready"
    start: Position = 0


class One(Scope, kw_only=True):
    position: Position


class Edit(One, kw_only=True):
    text: str


class Search(Scope, kw_only=True):
    error: str | None = None


class OfCause(Search, kw_only=True):
    """The dead letters that a page showed as one cause: `count` of them, the last at `until`."""

    cause: str
    until: Annotated[datetime, Meta(tz=True)]
    count: int


class Members(Search, kw_only=True):
    cause: str
    skip: Annotated[int, Meta(ge=0, le=2**31)] = 0


def overview(store: Store, history: History, asked: Since) -> dict[str, Any]:
    everything, errors = read_stats(store)
    names = set(store.names(asked.queue))

    def wanted(key: Key) -> bool:
        return key[0] in names and asked.group in (None, key[1])

    counts = [each for each in everything if wanted(each.key)]
    return {
        "location": store.shown,
        "kind": store.kind,
        "noun": store.noun,
        "now": time.time(),
        "choices": [{"queue": each.queue, "group": each.group} for each in everything],
        "errors": [{"queue": name, "error": str(error)} for name, error in errors.items()],
        "totals": totals(counts),
        "has_tenants": store.kind in ("queue", "tasks") and not remote(store.location),
        "workers": _workers(store, asked.queue) if store.kind == "tasks" else None,
        "groups": [each.fields() | {"flow": history.rates(each)} for each in counts],
        "points": history.points(asked.after, wanted),
    }


def _workers(store: Store, queue: str | None) -> dict[str, Any]:
    counts = worker_counts(store)
    unserved = [name for name in store.names(queue) if not counts[name]]
    return {"all": counts[None], "serving": counts[queue], "unserved": unserved}


def holdings(store: Store, asked: Scope) -> dict[str, Any]:
    held: list[tuple[Group, Holding]] = []
    for group in store.groups(asked.queue, asked.group):
        with group.if_available():
            held += [(group, run) for run in group.queue._inner.holdings(ALL_HOLDINGS, group.name)]
    held.sort(key=lambda each: each[1].since)
    rows = []
    for group, run in held[:_MOST_HOLDINGS]:
        with group.if_available():
            if (record := group.queue._inner.record(run.position, group.name)) is not None:
                rows.append(
                    group.fields() | _summary(store, group.queue_name, record) | asdict(run)
                )
    return {"holdings": rows, "more": max(len(held) - _MOST_HOLDINGS, 0)}


def messages(store: Store, asked: Page) -> dict[str, Any]:
    name = store.one_name(asked.queue)
    damage: list[Corrupt] = []
    if asked.state == "stored" or not store.group_names(name):
        with store.queue(name).replay(asked.start) as replay:
            records = skip_damage(replay, damage.append)
            rows = [_summary(store, name, record) for record in islice(records, _PAGE + 1)]
    else:
        found = in_states(store.one_group(name, asked.group), [asked.state], asked.start)
        rows = [_summary(store, name, each.record) for each in islice(found, _PAGE + 1)]
    return {
        "messages": rows[:_PAGE],
        "damage": list(map(str, damage[:_SAMPLES])),
        "next": rows[_PAGE]["position"] if len(rows) > _PAGE else None,
        "newest": store.queue(name)._inner.locate_last(_PAGE),
    }


def message(store: Store, asked: One) -> dict[str, Any]:
    name = store.one_name(asked.queue)
    group = store.one_group(name, asked.group) if store.group_names(name) else None
    group_name = group.name if group else None
    progress = group.queue._inner.progress(asked.position, group.name) if group else None
    record: Record[Any] | None = None
    if group and progress and progress.state == "dead":  # A damaged one has no record.
        found = dead.at(group, asked.position)
        record = found.letter if found else None
    record = record or store.queue(name)._inner.record(asked.position, group_name)
    if record is None:
        raise NotFound(f"message {asked.position} is no longer stored")
    return {
        **_summary(store, name, record),
        **_body(record),
        "queue": name,
        "group": group_name,
        "headers": pairs(record.headers),
        "state": progress.state if progress else "stored",
        "attempts": progress and progress.attempts,
        "due": progress and progress.due,
        "failures": last_failures(progress.failures if progress else []),
    }


def tenants(store: Store, asked: Scope) -> dict[str, Any]:
    """The largest. It reads the group's whole backlog, so the page asks only when it is told to."""
    group = store.one_group(asked.queue, asked.group)
    found = selection.tenants(group)
    return asdict(selection.tenant_limits(group)) | {
        "tenants": [each | {"tenant": term(each["tenant"])} for each in found[:_MOST_TENANTS]],
        "more": max(len(found) - _MOST_TENANTS, 0),
        "messages": sum(each["ready"] + each["delayed"] + each["in_flight"] for each in found),
    }


def _first_dead(store: Store, asked: Search) -> Iterator[dead.Letter]:
    """The dead letters that the page groups: the first so many, less those that do not match."""
    letters = dead.scan(store.groups(asked.queue, asked.group))
    return filter(dead.Filter(error=asked.error).admits, islice(letters, _MOST_DEAD_READ))


def causes(store: Store, asked: Search) -> dict[str, Any]:
    total = sum(each.stats.dead for each in group_stats(store, asked.queue, asked.group))
    found = dead.causes(_first_dead(store, asked))
    return {
        "total": total,
        "read": min(total, _MOST_DEAD_READ),
        "causes": [_cause(cause) for cause in found[:_MOST_CAUSES]],
        "more": max(len(found) - _MOST_CAUSES, 0),
    }


def _cause(cause: dead.Cause) -> dict[str, Any]:
    members = ((group, position) for group, each in cause.members.items() for position in each)
    samples = [each for place in islice(members, _SAMPLES) if (each := dead.at(*place))]
    failures = samples[0].letter.failures if samples else []
    return {
        "id": cause.id,
        "task": line(cause.task),
        "error": line(cause.error),
        "count": cause.count,
        "first": cause.first,
        "last": cause.last,
        "traceback": block(failures[-1].traceback or "") if failures else "",
        "letters": [_letter(each) for each in samples],
    }


def letters(store: Store, asked: Members) -> dict[str, Any]:
    found = (each for each in _first_dead(store, asked) if each.cause == asked.cause)
    page = islice(found, asked.skip, asked.skip + _PAGE)
    return {"letters": [_letter(each) for each in page]}


def _letter(each: dead.Letter) -> dict[str, Any]:
    facts = {"attempts": each.letter.attempts, "died": each.time}
    group = each.group
    return group.fields() | _summary(group.store, group.queue_name, each.letter) | facts


def _summary(store: Store, name: str, record: Record[Any]) -> dict[str, Any]:
    return {
        "position": record.position,
        "timestamp": record.timestamp,
        "key": line(record.key),
        "task": line(store.task_name(record)),
        "job": store.job_id(name, record) if store.kind == "tasks" else None,
        "priority": record.priority,
        "tenant": term(record.tenant),
        "expires": record.expires,
        "preview": preview(record, _PREVIEW),
    }


def _body(record: Record[Any]) -> dict[str, Any]:
    try:
        size = len(record.raw)
    except Corrupt as error:
        return {"codec": None, "size": None, "body": f"(damaged: {error})", "editable": False}
    if size > MOST_EDITED:
        text, body = None, f"({size:,} bytes, too many to show here: use `stowq export`)"
    else:
        text = editable_text(record)
        body = block(for_people(record) if text is None else text)
    # Only text that shows unchanged survives a text area.
    return {"codec": record.codec, "size": size, "body": body, "editable": body == text}


def pause(store: Store, asked: Scope) -> int:
    groups = store.groups(asked.queue, asked.group)
    for group in groups:
        group.queue.pause(group.name)
    return len(groups)


def resume(store: Store, asked: Scope) -> int:
    groups = store.groups(asked.queue, asked.group)
    for group in groups:
        group.queue.resume(group.name)
    return len(groups)


def retry_all(store: Store, asked: Scope) -> int:
    groups = store.groups(asked.queue, asked.group)
    return sum(group.queue.retry_dead(group=group.name) for group in groups)


def retry_cause(store: Store, asked: OfCause) -> int:
    return dead.retry(_of_cause(store, asked))


def drop_cause(store: Store, asked: OfCause) -> int:
    chosen = _of_cause(store, asked)
    if (count := sum(map(len, chosen.values()))) > asked.count:
        raise HTTPException(409, f"there are now {count:,} of these, so nothing was dropped")
    return dead.drop(chosen)


def retry_letter(store: Store, asked: One) -> int:
    return dead.retry(dead.select([_find_letter(store, asked)]))


def drop_letter(store: Store, asked: One) -> int:
    return dead.drop(dead.select([_find_letter(store, asked)]))


def edit_letter(store: Store, asked: Edit) -> int:
    dead.replace(_find_letter(store, asked), asked.text.encode())
    return 1


def _find_letter(store: Store, asked: One) -> dead.Letter:
    return dead.find(store.groups(asked.queue, asked.group), asked.position)


def _of_cause(store: Store, asked: OfCause) -> dead.Selection:
    shown = dead.Filter(cause=asked.cause, until=asked.until)
    return dead.select(filter(shown.admits, _first_dead(store, asked)))


VIEWS = (holdings, messages, message, tenants, causes, letters)
ACTIONS = (
    pause,
    resume,
    retry_all,
    retry_cause,
    drop_cause,
    retry_letter,
    drop_letter,
    edit_letter,
)
