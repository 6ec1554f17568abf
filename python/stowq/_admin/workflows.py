"""Workflows in an export of tasks: the field "workflow", and lines for blocked jobs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any, cast

import msgspec

from stowq._admin.payloads import body_fields
from stowq._admin.transfer import BadLine, ImportLine
from stowq._native import Item
from stowq.tasks._store import ids
from stowq.tasks._store.flows import transfer
from stowq.tasks._store.flows.transfer import Imported, Links
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.layout import Call, moment
from stowq.tasks._store.status import arguments_of

Fields = dict[str, Any]

_PAGE = 100


def exported(
    location: str, queues: Sequence[str], lines: Iterable[Fields], *, with_blocked: bool
) -> Iterator[Fields]:
    """`lines` of these queues' messages, and then those of their blocked jobs."""
    with JobStore(location, create=False) as jobs:
        # Read first, so that a job which reaches its queue meanwhile is not missed in both.
        found = transfer.unmoved(jobs) if with_blocked else ()
        blocked = {key: call for key, call in found if ids.from_key(key)[0] in queues}
        unread = iter(lines)
        while page := list(islice(unread, _PAGE)):
            keys = [ids.key_in(e["queue"], e["position"], e.get("headers", {})) for e in page]
            for key in keys:
                blocked.pop(key, None)
            yield from map(_with_links, page, transfer.links_of(jobs, keys))
        for key, call in blocked.items():
            yield _with_links(_fields(key, call), *transfer.links_of(jobs, [key]))


def _with_links(fields: Fields, links: Links | None) -> Fields:
    return fields if links is None else fields | {"workflow": msgspec.to_builtins(links)}


def _fields(key: str, call: Call) -> Fields:
    fields = {
        "queue": ids.from_key(key)[0],
        "key": call.key,
        "headers": call.headers,
        "due": moment(call.due),
        "priority": call.priority or None,
        "tenant": call.tenant,
        "expires": moment(call.expires),
        "state": "blocked",
        "codec": "msgpack",
    }
    raw = bytes(call.arguments)
    record: Any = SimpleNamespace(raw=raw, codec="msgpack", value=arguments_of(raw))
    return {name: each for name, each in fields.items() if each is not None} | body_fields(record)


def checked(entries: Iterable[ImportLine], queue: str | None) -> list[Imported]:
    """The jobs of the lines that have a workflow, in `queue` or else each in its own."""
    jobs = []
    for entry in entries:
        item = cast("Item[msgspec.Raw]", entry.item)
        try:
            links = msgspec.convert(entry.workflow, Links)
            if entry.codec != "msgpack" or ids.TASK_HEADER not in (item.headers or {}):
                raise ValueError("only a job can have a workflow")
            call = msgspec.structs.replace(Call.of(item, 0), arguments=msgspec.Raw(item.value))
            msgspec.msgpack.decode(call.arguments, type=msgspec.Raw)
            transfer.check(links)
        except (ValueError, msgspec.DecodeError) as error:
            raise BadLine(entry.number, f'its "workflow" cannot be used: {error}') from None
        call.dedup_id = None
        jobs.append(Imported(queue or str(entry.queue), call, links))
    return transfer.in_order(jobs)


def refuse_blocked(entries: Iterable[ImportLine]) -> None:
    """For a target that is no tasks directory, where they would not wait."""
    for entry in entries:
        if entry.workflow and entry.workflow.get("when"):
            raise BadLine(entry.number, "this job is blocked, so it can go only into tasks")


def load(location: str, jobs: Sequence[Imported]) -> int:
    with JobStore(location, create=False) as store:
        return transfer.load(store, jobs)
