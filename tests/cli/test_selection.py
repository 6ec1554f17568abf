"""The commands, on messages with a priority, a tenant or an expiry, and on complete queues."""

import json
from datetime import UTC, datetime, timedelta

import pytest

import stowq
from cli.test_kinds import make_bus, make_streams, make_tasks
from rig.mishaps import ESCAPES, bury
from rig.queues import counts, drain, take
from rig.shell import on_terminal, sh
from rig.waiting import eventually
from stowq import Item

PAST, FUTURE = datetime(2020, 1, 1, tzinfo=UTC), datetime(2999, 1, 1, tzinfo=UTC)
SELECTED = {"priority": 7, "tenant": "acme", "expires": FUTURE}


def selection(record):
    return {name: getattr(record, name) for name in SELECTED}


def test_put_gives_each_line_its_priority_tenant_and_expiry(queue, path):
    sh("put", path, "low", "--priority", -5, "--expires", "1h")
    options = "--priority", 7, "--tenant", "acme", "--expires", "2999-01-01T00:00Z"
    sh("put", path, *options, input="a\nb\n")
    first, second, low = queue.reader().recv_many(3)
    assert (selection(first), selection(second), low.value) == (SELECTED, SELECTED, "low")
    assert abs(low.expires - low.timestamp - timedelta(hours=1)) < timedelta(minutes=5)


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--priority=101", "-100<=x<=100"),
        ("--tenant=", "tenant"),
        ("--tenant=" + "x" * 1025, "1024"),
        ("--expires=soon", "not a duration"),
        ("--expires=2999-01-01T00:00", "no time zone"),
    ],
    ids=lambda text: text[:20],
)
def test_put_refuses_a_bad_option_and_makes_nothing(option, said, path):
    assert said in sh("put", path, "a", option, status=2).err.replace(",", "")
    assert not path.exists()


def test_every_listing_shows_them_and_a_tenant_stays_text(queue, path):
    options = SELECTED | {"tenant": ESCAPES}
    bury(queue, "dead", "why", **options)
    queue.enqueue("ready", **options)
    for command in ("peek", "tail", "dead list", "dead show --all", "tenants"):
        words = command.split()
        shown = on_terminal(*words[:2], path, *words[2:])
        assert "\\x1b" in shown and ESCAPES not in shown
        assert command == "tenants" or ("2999-01-01T00:00:00Z" in shown and " 7" in shown)
    for command in ("peek", "dead list", "get"):
        line = sh(*command.split(), path, "--json").json
        assert (options | {"expires": FUTURE.isoformat()}).items() <= line.items()


def test_export_and_import_keep_them(queue, path, tmp_path):
    queue.enqueue_many(["plain", Item("urgent", **SELECTED)])
    sh("import", tmp_path / "new", input=sh("export", path).raw)
    with stowq.Queue(tmp_path / "new") as new:
        urgent, plain = new.reader().recv_many(2)
        assert (urgent.value, selection(urgent)) == ("urgent", SELECTED)
        assert selection(plain) == {"priority": 0, "tenant": None, "expires": None}


def test_a_message_that_had_started_does_not_expire_by_being_imported(path, tmp_path):
    with stowq.Queue(path) as queue:
        queue._inner.set_clock(PAST.timestamp() - 60)
        bury(queue, "dead", "why", expires=PAST)
    unstarted = json.dumps({"value": "late", "expires": PAST.isoformat()}).encode()
    sh("import", tmp_path / "new", input=sh("export", path).raw + unstarted)
    with stowq.Queue(tmp_path / "new") as new:
        assert (drain(new.reader()), new.stats().expired) == (["dead"], 1)


@pytest.mark.parametrize(
    "field", ['"priority": 101', '"tenant": ""', '"expires": "2999-01-01T00:00:00"']
)
def test_import_names_a_line_with_a_bad_one_and_stores_nothing(field, queue, path):
    error = sh("import", path, input=f'{{"value": 1}}\n{{"value": 2, {field}}}', status=1).err
    assert "line 2" in error and field.split('"')[1] in error
    assert counts(queue) == {}


@pytest.mark.parametrize("make", [make_bus, make_streams])
def test_topics_and_streams_refuse_what_they_cannot_honour(make, path):
    inner = make(path)
    name = inner.partition("/")[2]
    for place in ([path, "-q", name], [path / inner]):
        assert "takes no priority" in sh("put", *place, "a", "--tenant", "t", status=1).err
        line = '{"value": 1, "priority": 1}'
        assert "line 1: a" in sh("import", *place, input=line, status=1).err
        assert "only a plain queue" in sh("complete", place[0], status=1).err
    assert "has no tenants" in sh("tenants", path, "-q", name, "--rate", "1/s", status=1).err
    assert sh("stats", path, "--json").json["enqueued"] == 2


def test_the_queues_of_workers_cannot_be_completed(path):
    assert "only a plain queue" in sh("complete", path / make_tasks(path), status=1).err


def test_stats_has_the_positions_and_what_has_expired(queue, path):
    queue.enqueue("late", expires=PAST)
    first, second = queue.enqueue_many(["a", "b"])
    held = take(queue.reader())
    expected = {"expired": 1, "floor": first, "next": second, "tip": second + 1}
    report = sh("stats", path, "--json").json
    assert expected.items() <= report.items() and expected.items() <= report["groups"][0].items()
    head, row = sh("stats", path).lines
    assert head.split()[-5:-1] == ["EXPIRED", "FLOOR", "NEXT", "TIP"]
    assert row.split()[-6:-2] == list(map(str, expected.values()))
    held.ack()


def test_tenants_are_listed_and_limited_and_a_limited_backlog_fails_a_check(queue, path):
    queue.enqueue_many([*(Item(n, tenant="large") for n in range(5)), Item(5, tenant="small"), 6])
    sh("tenants", path, "--rate", "1/h")
    assert "each limited to rate 1/h, concurrency 2" in sh("tenants", path, "--concurrency", 2).out
    assert sorted(sh("get", path).lines) == ["0", "5", "6"]
    queue.enqueue_many([Item(7, tenant="a"), Item(8, delay=3600)])
    shown = sh("tenants", path, "--json").json
    assert (shown["rate"], shown["concurrency"]) == ("1/h", 2)
    found = [(each["tenant"], each["ready"], each["delayed"]) for each in shown["tenants"]]
    assert found == [("large", 4, 0), (None, 0, 1), ("a", 1, 0)]
    assert sh("tenants", path, "-n", 1).lines[-1].startswith("and 2 more")
    depth, age = sh("stats", path, "--max-depth", 3, "--max-age", "1ms", status=3).lines
    assert "5 messages ready" in depth and "has waited" in age
    for bad in ("--rate=fast", "--rate=0/s", "--concurrency=0"):
        sh("tenants", path, bad, status=2)
    lifted = sh("tenants", path, "--rate", "none", "--json").json
    assert (lifted["rate"], lifted["concurrency"]) == (None, 2)
    assert sorted(drain(queue.reader())) == [1, 2, 3, 4, 7]


def test_a_seek_forward_warns_of_what_was_settled_out_of_turn(queue, path):
    _, urgent, _ = queue.enqueue_many(["old", Item("urgent", priority=1), "new"])
    take(queue.reader()).ack()
    assert "delivers again about 1 " in sh("seek", path, urgent, status=1).err


def test_followers_end_when_a_complete_queue_has_nothing_left(queue, path, children):
    queue.enqueue_many(["held", "a"])
    held = take(queue.reader())
    getting, tailing = (children.stowq(each, path, "--follow") for each in ("get", "tail"))
    assert getting.line() == "a" and tailing.line().endswith("held")
    eventually(lambda: queue.stats().acked)
    sh("complete", path)
    assert tailing.wait() == 0
    assert "complete" in sh("put", path, "b", status=1).err
    assert sh("stats", path).lines[1].endswith("complete")
    held.release()
    assert (getting.rest(), getting.wait()) == (["held"], 0)
    assert sh("get", path).out == ""
    sh("reopen", path)
    sh("put", path, "b")
    assert sh("get", path).lines == ["b"]
