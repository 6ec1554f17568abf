"""What workflows stand on, where the key-value store differs from a table."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import stowq
from rig.waiting import eventually
from stowq._backend.tasks import ABSENT, NOWHERE, Change, Result
from stowq.nats._client.stream import Stream
from stowq.nats._remote import open_tasks

KEY = ("step", "a.b *>", "\ud800" + "é" * 1999)


@pytest.fixture
def store(url):
    with closing(open_tasks(f"{url}?ack_wait=2")) as store:
        yield store


@pytest.fixture
def entries(server, url):
    """How many entries the server has for the records, tombstones included."""
    name = f"KV_stowq-jobs_{url.rpartition('/')[2]}"
    return lambda: server.api(f"STREAM.INFO.{name}")["state"]["messages"]


def due(store, now):
    return [entry.key for page in store.records.due(now) for entry in page]


def test_records_follow_a_model(store, entries):
    records, choose, model = store.records, random.Random(1), {}
    keys = [(kind, owner, str(n)) for kind in "ab" for owner in ("", "x.*") for n in range(25)]
    for step in range(40):
        changes = [
            Change(
                key,
                choose.choice([None, b"", b"%d" % step]),
                choose.choice([None, ABSENT, model.get(key, (0, 0, 1))[2]]),
                choose.choice([None, choose.uniform(0, 300)]),
            )
            for key in choose.sample(keys, 15)
        ]
        for (key, body, over, review), revision in zip(
            changes, records.write(changes), strict=True
        ):
            holds = over in (None, model.get(key, (0, 0, ABSENT))[2])
            assert (revision is not None) == holds
            if holds and body is None:
                assert revision == ABSENT
                model.pop(key, None)
            elif holds:
                model[key] = (key, body, revision, review)
        expected = [each[:3] for each in sorted(model.values(), key=lambda each: each[2])]
        assert records.read(keys) == [model[key][:3] if key in model else None for key in keys]
        assert records.scan("a", 0, 30) == [each for each in expected if each[0][0] == "a"][:30]
        assert sorted(records.under("b", ["x.*", *map(str, range(step))])) == sorted(
            each for each in expected if each[0][:2] == ("b", "x.*")
        )
        now = choose.uniform(0, 300)
        assert set(due(store, now)) == {k for k, v in model.items() if (v[3] or 301) <= now}
    assert entries() == len(model)


def test_a_tombstone_that_a_crash_left_is_absent_and_goes_by_itself(store, entries, monkeypatch):
    async def crash(*_):
        raise stowq.nats.Unreachable("cut off")

    records, other = store.records, ("step", "", "")
    records.write([Change(KEY, b"old"), Change(other, b"old")])
    with monkeypatch.context() as patch:
        patch.setattr(Stream, "delete", crash)
        with pytest.raises(stowq.nats.Unreachable):
            records.write([Change(KEY, None), Change(other, None)])
    assert (records.read([KEY]), records.scan("step", 0, 1)) == ([None], [])
    assert records.under("step", [KEY[1]]) == []
    [revision] = records.write([Change(KEY, b"new", ABSENT)])
    assert records.read([KEY], head=2) == [(KEY, b"ne", revision)]
    assert (entries(), due(store, 1e12), entries()) == (2, [], 1)


def test_of_those_who_make_and_delete_one_key_only_one_has_it_at_a_time(store):
    def contend(name):
        won = 0
        while won < 10:
            if revision := store.records.write([Change(KEY, name, ABSENT)])[0]:
                assert store.records.read([KEY]) == [(KEY, name, revision)]
                assert store.records.write([Change(KEY, None, revision)]) == [ABSENT]
                won += 1
        return won

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(contend, [b"a", b"b", b"c"])) == [10] * 3


def test_a_record_may_be_as_large_as_a_result_and_a_larger_one_stores_nothing(store):
    key, body = ("step", "default.17", "charge"), bytes(store.results.max_bytes + 100)
    with pytest.raises(stowq.TooLarge, match="max_payload"):
        store.records.write([Change(key, b""), Change(KEY, body)])
    assert all(store.records.write([Change(key, body, ABSENT, 1e9 / 3)]))


def test_results_say_which_may_have_been_deleted(store):
    results = store.results
    store.queue("q").enqueue_many(range(9), atomic=False)
    stored = [Result("q", at, expires, b"") for at, expires in [(3, 10), (1, 20), (2, 30)]]
    results.put(stored, replace=False, keep_newest=None)
    assert (results.since(1, 1), results.forgotten("q")) == ([(2, stored[1])], NOWHERE)
    store.prune(15)
    assert (results.get_many([("q", 3), ("q", 1)]), results.forgotten("q")) == (
        [None, stored[1]],
        3,
    )
    results.put([Result("q", 5, 40, b""), Result("q", 4, 40, b"")], replace=False, keep_newest=1)
    results.put([], replace=False, keep_newest=None)
    assert results.get("q", 5) is None
    assert results.forgotten("q") >= 5


def test_a_worker_is_listed_until_it_leaves_or_dies(store, url, children):
    other = children.python(
        """
        import sys
        from stowq.nats._remote import open_tasks
        store = open_tasks(sys.argv[1])
        store.presence.join(b"other")
        print("joined")
        input()
        """,
        url,
    )
    other.expect("joined")
    leave = store.presence.join(b"\xff")
    eventually(lambda: sorted(store.presence.live()) == [b"other", b"\xff"])
    other.kill()
    eventually(lambda: store.prune(0) or store.presence.live() == [b"\xff"])
    leave()
    assert store.presence.live() == []


@pytest.mark.parametrize("option", [{"key": "k"}, {"tenant": "acme"}], ids=str)
def test_what_the_queue_cannot_keep_is_refused_before_a_job_is_blocked(url, option):
    with stowq.Tasks(url) as app:
        task = app.task(name="nothing")(lambda: None)
        first = task.enqueue()
        with pytest.raises(stowq.Unsupported, match=next(iter(option))):
            task.using(after=[first], **option).enqueue()
        assert [job.id for job in app.jobs()] == [first.id]
