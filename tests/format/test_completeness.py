"""The stored queues use every feature of the format, as stowq.pure's parsers see them."""

from pathlib import Path

import pytest

from stowq.pure import _events, _frames, _manifest

QUEUES = Path(__file__).parent / "version-1"
MANIFESTS = {
    path: _manifest.unpack_manifest((path / "manifest").read_bytes(), str(path))
    for path in QUEUES.iterdir()
}
JOURNALS = [(path, each) for path, manifest in MANIFESTS.items() for each in manifest.journals]
SECTIONS = [section for _, journal in JOURNALS for section in journal.sections]


def frames_of(*roles):
    """Each frame's flags and records. A damaged one has no records."""
    for path, journal in JOURNALS:
        for section in journal.sections if journal.role[0] in roles else ():
            with open(path / journal.file_name(section), "rb") as file:
                for frame in _frames.frames(file.fileno(), section.salt, 0, 1 << 30):
                    yield frame.flags, _frames.read_records(file.fileno(), frame, 1 << 30) or []


@pytest.fixture(scope="module")
def events():
    ledgers = frames_of(_manifest.STANDBY, _manifest.GROUP)
    return [_events.EVENT.unpack(record) for _, records in ledgers for record in records]


def test_every_event(events):
    assert {event[0] for event in events} == set(range(24))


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
    for bit in (1, 2, 4, 8, 16):
        assert {flags & bit for flags, _ in frames} == {0, bit}
    item_flags = {record[0] for _, records in frames for record in records}
    assert {flags & 3 for flags in item_flags} == set(range(4))
    for bit in (4, 8, 16, 32):
        assert {flags & bit for flags in item_flags} == {0, bit}


def test_every_role_and_option():
    roles = [journal.role for _, journal in JOURNALS]
    assert {role[0] for role in roles} == set(range(4))
    assert {role[2] is None for role in roles if role[0] == _manifest.GROUP} == {True, False}
    given = {name for manifest in MANIFESTS.values() for name, _ in manifest.options}
    # The stored queues are 0.1's, which had no floor. tests/pure exchanges one.
    assert (
        given | {"_floor", "_kinds", "_complete"}
        == MANIFESTS[QUEUES / "whole"].options_in_force().keys()
    )


def test_every_field_of_a_manifest_and_a_section():
    for field in ("pruned", "torn_tails", "settled"):
        assert any(getattr(manifest, field) for manifest in MANIFESTS.values()), field
    assert any(section.unsettled_since for section in SECTIONS)
    assert any(section.count < section.end - section.first for section in SECTIONS)
