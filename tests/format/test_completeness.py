"""The stored queues use every feature of the format, as stowq.pure's parsers see them."""

from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import pytest

from stowq.pure import _encoding as e
from stowq.pure import _events, _frames, _items, _manifest

HERE = Path(__file__).parent
MANIFESTS = {
    path: _manifest.unpack_manifest((path / "manifest").read_bytes(), str(path))
    for path in HERE.glob("version-*/*")
}
JOURNALS = [(path, each) for path, manifest in MANIFESTS.items() for each in manifest.journals]
SECTIONS = [section for _, journal in JOURNALS for section in journal.sections]


def frames_of(*roles, under=HERE):
    """Each frame and its records. A damaged one has no records."""
    for path, journal in JOURNALS:
        is_wanted = journal.role[0] in roles and path.is_relative_to(under)
        for section in journal.sections if is_wanted else ():
            with open(path / journal.file_name(section), "rb") as file:
                for frame in _frames.frames(file.fileno(), section.salt, 0, 1 << 30):
                    yield frame, _frames.read_records(file.fileno(), frame, 1 << 30) or []


def events_under(folder):
    ledgers = frames_of(_manifest.STANDBY, _manifest.GROUP, under=folder)
    return [_events.EVENT.unpack(record) for _, records in ledgers for record in records]


@pytest.fixture(scope="module")
def events():
    return events_under(HERE)


def test_every_event(events):
    assert {event[0] for event in events_under(HERE / "version-1")} == set(range(24))
    assert {event[0] for event in events} == set(range(len(_events.FIELDS)))


def test_a_snapshot_with_two_bitmaps_and_all_that_is_known_of_tenants(events):
    ledgers = frames_of(_manifest.GROUP, under=HERE / "version-2")
    batches = [{record[0] for record in records} for _, records in ledgers]
    tenants = {_events.LIMIT, _events.COUNT, _events.BEGIN, _events.TURN}
    assert any({_events.START, _events.EXPIRED, *tenants} <= batch for batch in batches)
    assert {event[1] for event in events if event[0] == _events.AHEAD} == {0, 2**22}


def test_every_fate_and_standing(events):
    assert {event[3][0] for event in events if event[0] == _events.FAIL} == set(range(3))
    restored = [event[2] for event in events if event[0] == _events.RESTORE]
    assert {entry.standing[0] for entry in restored} == set(range(5))


def test_leases_and_the_terms_of_a_claim(events):
    assert {event[3] is None for event in events if event[0] == _events.CLAIM} == {True, False}
    holds = [event[2] for event in events if event[0] == _events.OPEN]
    for field in ("max_attempts", "holds_key", "counts_deaths", "alone"):
        assert any(getattr(hold, field) for hold in holds), field


def test_every_flag_and_codec():
    frames = list(frames_of(_manifest.ITEMS))
    for bit in (1, 2, 4, 8, 16, 32, 64, 128):
        assert {frame.flags & bit for frame, _ in frames} == {0, bit}
    item_flags = {record[0] for _, records in frames for record in records}
    assert {flags & 3 for flags in item_flags} == set(range(4))
    for bit in (4, 8, 16, 32, 64, 128):
        assert {flags & bit for flags in item_flags} == {0, bit}


def test_every_role_and_option():
    roles = [journal.role for _, journal in JOURNALS]
    assert {role[0] for role in roles} == set(range(6))
    assert {role[2] is None for role in roles if role[0] == _manifest.GROUP} == {True, False}
    given = {name for manifest in MANIFESTS.values() for name, _ in manifest.options}
    assert given == MANIFESTS[HERE / "version-1" / "whole"].options_in_force().keys()


def test_every_field_of_a_manifest_and_a_section():
    for field in ("pruned", "torn_tails", "settled"):
        assert any(getattr(manifest, field) for manifest in MANIFESTS.values()), field
    assert any(section.unsettled_since for section in SECTIONS)
    assert any(section.count < section.end - section.first for section in SECTIONS)


def test_the_journal_of_causes_has_every_record():
    """stowq.pure never reads it, so this is the check of its description."""
    cause_record = e.choice(
        (), (e.U64, e.TEXT), (e.U64, e.U64, e.U64, e.U64), (e.U64, e.U64), (e.U64,)
    )
    batches = [
        list(map(cause_record.unpack, records)) for _, records in frames_of(_manifest.CAUSES)
    ]
    assert batches[:2] == [
        [(0,), (1, 7, "orders"), (2, 7, 58, 0, 58), (2, 7, 59, 0, 59), (4, 60)],
        [(3, 7, 58), (4, 60)],
    ]


def positions_in(runs):
    source, positions, end = BytesIO(runs), [], 0
    while source.tell() < len(runs):
        distance, has_length = divmod(e.U64.read(source), 2)
        start = end + distance
        end = start + (e.U64.read(source) if has_length else 1)
        positions += range(start, end)
    return positions


@pytest.mark.parametrize("name", ["lanes", "jobs"])
def test_the_index_says_what_the_items_do(name):
    """stowq.pure never reads the index, so this is the check of its description."""
    index_record = e.choice(
        (e.U64, e.U64, e.U64, e.BOOL, e.optional(e.TIME), e.many(e.I8)),
        (e.many(e.row(e.U64, e.U64, e.BYTES)),),
        (e.many(e.row(e.U64, e.BYTES)),),
    )
    path = HERE / "version-2" / name
    _, chunk = next(frames_of(_manifest.INDEX, under=path))
    summary, *parts, (_, keys) = map(index_record.unpack, chunk)
    _, first, end, count, by_kind, first_expiry, priorities = summary
    codec = _items.ItemCodec(SimpleNamespace(typed=False), MANIFESTS[path].options_in_force())
    items = {
        position: codec.fields((frame.time, record))
        for frame, records in frames_of(_manifest.ITEMS, under=path)
        for position, record in enumerate(records, frame.first)
        if first <= position < end
    }
    assert (count, by_kind) == (len(items), name == "jobs")
    assert first_expiry == min(item.expires for item in items.values() if item.expires)
    assert {
        position: (priority, tenant, kind)
        for priority, (_, lanes) in zip(priorities, parts, strict=True)
        for tenant, kind, runs in lanes
        for position in positions_in(runs)
    } == {
        at: (it.priority, _items.hash_name(it.tenant), _items.hash_name(it.headers.get("task")))
        for at, it in items.items()
    }
    assert {at: key for key, runs in keys for at in positions_in(runs)} == {
        at: _items.hash_key(item.key) for at, item in items.items() if item.key
    }
