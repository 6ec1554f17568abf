"""What is noted about a job beside its queue: its steps, its progress, and a request to stop."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw

from stowq._backend.tasks import ABSENT, Change
from stowq.tasks._store.base import BaseStore
from stowq.tasks._store.layout import PROGRESS, STEP, STOP, decode_step, encode, moment
from stowq.tasks._store.reports import JobProgress, StepInfo
from stowq.tasks._store.status import value_text

_decode_progress = msgspec.msgpack.Decoder(JobProgress).decode


def step_results(store: BaseStore, job: str) -> dict[str, Raw]:
    entries = store.backend.records.under(STEP, [job])
    return {each.key[2]: decode_step(each.body)[1] for each in entries}


def put_step(store: BaseStore, job: str, name: str, result: Raw) -> Raw:
    """Returns the result that stands: an attempt that has lost its job may have been first."""
    key, body = (STEP, job, name), encode((store.now(), result))
    if store.backend.records.write([Change(key, body, ABSENT, store.next_review())]) != [None]:
        return result
    earlier = store.read(key)
    return decode_step(earlier.body)[1] if earlier else result


def steps(store: BaseStore, job: str) -> list[StepInfo]:
    """In the order in which they succeeded."""
    entries = store.backend.records.under(STEP, [job])
    found = [(*decode_step(each.body), each) for each in entries]
    found.sort(key=lambda each: (each[0], each[2].revision))
    return [StepInfo(each.key[2], moment(time), value_text(raw)) for time, raw, each in found]


def put_progress(store: BaseStore, job: str, progress: JobProgress) -> None:
    change = Change((PROGRESS, job, ""), encode(progress), None, store.next_review())
    store.backend.records.write([change], use_reserve=False)


def progress_of(store: BaseStore, jobs: Sequence[str]) -> list[JobProgress | None]:
    entries = store.backend.records.read([(PROGRESS, job, "") for job in jobs])
    return [entry and _decode_progress(entry.body) for entry in entries]


def ask_to_stop(store: BaseStore, job: str) -> None:
    store.backend.records.write([Change((STOP, job, ""), b"")])


def has_stops(store: BaseStore) -> bool:
    return bool(store.backend.records.scan(STOP, 0, 1))


def must_stop(store: BaseStore, jobs: Sequence[str]) -> list[bool]:
    entries = store.backend.records.read([(STOP, job, "") for job in jobs])
    return [entry is not None for entry in entries]


def withdraw_stop(store: BaseStore, job: str) -> None:
    store.backend.records.write([Change((STOP, job, ""), None)])
