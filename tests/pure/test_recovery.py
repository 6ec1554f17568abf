"""Each implementation recovers what the other left: torn tails, kills and damage."""

import os

import pytest
from crc32c import crc32c

import stowq
import stowq.pure
from rig.directories import contents, find, flip, sections
from rig.implementations import copy, damage, deliveries
from rig.queues import counts, drain, take, values_of

VALUES = [b"message %d" % number for number in range(10)]
ONCE = [(value, 1) for value in VALUES]


def fill(open_queue, path, **options):
    with open_queue(path, **options) as queue:
        for value in VALUES:
            queue.enqueue(value)


def goes_on(writing, reading, path):
    """A recovery is not over until the queue has been written to and opened again."""
    with reading(path) as queue:
        queue.enqueue(b"new")
    with writing(path) as queue:
        assert deliveries(queue.reader()) == [(b"new", 1)]


def unconfirmed(writing, path):
    """A queue whose power was cut before its last batch, of several frames, was synced."""
    with writing(path, durability="process") as queue:
        queue.enqueue_many(VALUES)
        queue.sync()
        cut = copy(path, path.with_name("cut"))
        queue.enqueue_many([b"<%d>" % number + bytes(20_000) for number in range(5)])
        [file] = sections(path)
        (cut / file.name).write_bytes(file.read_bytes())
    return cut


@pytest.mark.parametrize("tear", [os.truncate, flip], ids=["cut_short", "a_hole"])
@pytest.mark.parametrize(("near", "by"), [(b"<0>", -20), (b"<1>", 0), (b"<2>", -20), (b"<4>", 0)])
def test_a_torn_batch_is_cut_whole_and_counted(writing, reading, path, tear, near, by):
    path = unconfirmed(writing, path)
    file, offset = find(path, near)
    tear(file, offset + by)
    with reading(path) as queue:
        assert (deliveries(queue.reader()), queue.stats().torn_tails) == (ONCE, 1)
        assert queue.enqueue(b"next") > 15
        drain(queue.reader())
    goes_on(writing, reading, path)
    assert damage(path) == []


def test_a_whole_unconfirmed_batch_stays_and_zeros_are_no_torn_tail(writing, reading, path):
    path = unconfirmed(writing, path)
    os.truncate(sections(path)[0], 200_000)
    with reading(path) as queue:
        assert (len(drain(queue.reader())), queue.stats().torn_tails) == (15, 0)
    goes_on(writing, reading, path)


def test_a_ledger_that_names_lost_messages_settles_no_new_one(writing, reading, path):
    with writing(path, durability="process", groups=["default"]) as queue:
        queue.enqueue(b"kept")
        queue.sync()
        cut = copy(path, path.with_name("cut"))
        queue.enqueue_many([b"acked", b"held"])
        queue.reader().recv_many(3)[1].ack()
        [ledger] = path.glob("ledger*")
        (cut / ledger.name).write_bytes(ledger.read_bytes())
    with reading(cut) as queue:
        queue.enqueue_many([b"a", b"b"])
        assert drain(queue.reader()) == [b"kept", b"a", b"b"]
        assert counts(queue) == {}
    goes_on(writing, reading, cut)


def test_a_killed_process_loses_nothing_confirmed(writing, reading, path, children):
    child = children.python(
        f"""
        import itertools, sys, stowq.pure
        queue = {"stowq" if writing is stowq.Queue else "stowq.pure"}.Queue(sys.argv[1])
        queue.enqueue(0)
        held = queue.reader().recv()
        for number in itertools.count(1):
            queue.enqueue(number)
            print(number, flush=True)
        """,
        path,
    )
    while child.line() != "50":
        pass
    child.kill()
    confirmed = max([50, *map(int, child.rest())])
    with reading(path) as queue:
        found = deliveries(queue.reader())
    assert len(found) > confirmed
    assert found == [(0, 2), *[(number, 1) for number in range(1, len(found))]]


@pytest.mark.parametrize("clean", [True, False], ids=["closed", "killed"])
@pytest.mark.parametrize("part", [0, -20], ids=["body", "header"])
@pytest.mark.parametrize("index", [4, 9])
def test_a_damaged_message_is_reported_once_and_the_rest_arrive(
    writing, reading, path, clean, part, index
):
    with writing(path) as queue:
        for value in VALUES:
            queue.enqueue(value)
        queue.sync()
        path = path if clean else copy(path, path.with_name("killed"))
    file, offset = find(path, VALUES[index])
    flip(file, offset + part)
    damaged = file.read_bytes()[: offset + len(VALUES[index])]
    with reading(path) as queue:
        assert deliveries(queue.reader()) == [*ONCE[:index], [index], *ONCE[index + 1 :]]
        assert queue.stats().torn_tails == 0
        assert file.read_bytes().startswith(damaged)
    with writing(path) as queue:
        [letter] = queue.dead_letters()
        assert letter.position == index
        with pytest.raises(stowq.Corrupt):
            _ = letter.raw
    goes_on(writing, reading, path)


def test_later_frames_vouch_for_a_damaged_one_when_there_is_no_mark(writing, reading, path):
    with writing(path) as queue:
        for value in VALUES:
            queue.enqueue(value)
        path = copy(path, path.with_name("killed"))
    (path / "marks").unlink(missing_ok=True)
    flip(*find(path, VALUES[8]))
    with reading(path) as queue:
        assert deliveries(queue.reader()) == [*ONCE[:8], [8], ONCE[9]]
        assert queue.stats().torn_tails == 0
    goes_on(writing, reading, path)


@pytest.mark.parametrize(("index", "lost"), [(1, [4, 5, 6, 7]), (2, [8, 9])])
@pytest.mark.parametrize("lose", [os.unlink, lambda file: os.truncate(file, 40)], ids=["rm", "cut"])
def test_a_lost_section_is_damage(writing, reading, path, index, lost, lose):
    fill(writing, path, items_per_section=4)
    lose(sections(path)[index])
    with reading(path) as queue:
        assert deliveries(queue.reader()) == [*ONCE[: lost[0]], lost, *ONCE[lost[-1] + 1 :]]
    goes_on(writing, reading, path)


@pytest.mark.parametrize("lose", [os.unlink, lambda file: os.truncate(file, 0)], ids=["rm", "cut"])
def test_a_section_that_was_in_use_is_not_lost_in_silence_for_want_of_a_mark(
    writing, reading, path, lose
):
    with writing(path) as queue:
        queue.enqueue(b"confirmed")
        path = copy(path, path.with_name("killed"))
    (path / "marks").unlink(missing_ok=True)
    lose(*sections(path))
    with reading(path) as queue:
        assert deliveries(queue.reader()) == [[0]]
    goes_on(writing, reading, path)


def test_a_lost_section_with_gaps_makes_no_more_dead_letters_than_it_had_messages(writing, path):
    with stowq.Queue(path, items_per_section=100) as queue:
        queue.enqueue_many(range(100))
        queue.enqueue(b"newest")
        with queue.reader().recv_many(101) as batch:
            batch[0].reject()
            batch[99].reject()
        queue.sync()
        queue.add_group("late")
    sections(path)[0].unlink()
    with writing(path) as queue:
        assert deliveries(queue.reader("late")) == [list(range(100)), (b"newest", 1)]
        assert counts(queue, "late") == {"dead": 2}


def test_a_mended_message_outlives_the_repair_of_its_original(writing, path):
    with stowq.Queue(path) as queue:
        queue.enqueue(b"original")
        take(queue.reader()).reject()
        queue.replace_dead(0, b"mended")
    flip(*find(path, b"original"))
    stowq._native.repair(str(path), str(path.with_name("aside")))
    with writing(path) as queue:
        assert deliveries(queue.reader()) == [(b"mended", 1)]


def test_an_older_copy_of_the_manifest_is_refused_and_costs_no_section(writing, reading, path):
    writing(path, items_per_section=4).close()
    older = (path / "manifest").read_bytes()
    fill(writing, path)
    (path / "manifest").write_bytes(older)
    with pytest.raises(stowq.Corrupt, match="older"):
        reading(path)
    assert len(sections(path)) == 3


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [(b"man\2", b"man\3", "version 3.*version 2"), (b"keep", b"kept", "kept")],
    ids=["version", "option"],
)
def test_the_manifest_of_a_later_release_is_refused_and_left_alone(
    writing, reading, path, old, new, complaint
):
    writing(path, keep=1).close()
    later = (path / "manifest").read_bytes()[:-4].replace(old, new)
    (path / "manifest").write_bytes(later + crc32c(later).to_bytes(4, "little"))
    before = contents(path)
    with pytest.raises(stowq.Unsupported, match=f"{complaint}.*upgrade"):
        reading(path)
    assert contents(path) == before


@pytest.mark.parametrize("name", ["manifest", "ledger*"])
@pytest.mark.parametrize("harm", [os.unlink, lambda file: flip(file, 50)], ids=["rm", "flip"])
def test_a_damaged_manifest_or_ledger_names_repair_and_costs_no_message(
    writing, reading, path, name, harm
):
    fill(writing, path, groups=["default"])
    harm(next(path.glob(name)))
    with pytest.raises(stowq.Corrupt, match="stowq repair"), reading(path) as queue:
        take(queue.reader())
    stowq._native.repair(str(path), str(path.with_name("aside")))
    with reading(path) as queue:
        assert values_of(queue.replay()) == VALUES


def test_no_flipped_byte_gives_a_wrong_message_or_a_silent_loss(path):
    with stowq.Queue(path, compression=1) as queue:
        values = [b"one", b"two" * 30, b"three"]
        for value in values:
            queue.enqueue(value)
    [file] = sections(path)
    with stowq.pure.Queue(path) as queue:
        for offset in range(32, file.stat().st_size):
            flip(file, offset)
            records, found, lost = queue.replay(), {}, []
            while len(found) + len(lost) < len(values):
                try:
                    record = next(records)
                    found[record.position] = record.value
                except stowq.Corrupt as error:
                    lost += error.positions
            assert len(lost) == 1
            assert found == {at: value for at, value in enumerate(values) if at not in lost}
            flip(file, offset)
