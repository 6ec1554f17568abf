"""`stowq forward`, from queues with priorities, tenants, expiry or an end."""

import json
import signal
from datetime import UTC, datetime

import pytest

import stowq
from rig.kafka_mock import read_kafka
from rig.queues import counts, drain, take, values_of
from rig.shell import sh
from rig.waiting import eventually
from stowq import Item

FUTURE = datetime(2999, 1, 1, tzinfo=UTC)
SELECTED = {"priority": 7, "tenant": "acme\r\nNats-Rollup: all é", "expires": FUTURE}


def test_nats_gets_priority_and_expiry_and_a_tenant_as_a_label(local, url, opened, burst):
    local.enqueue("plain")
    burst(local.path, url)
    local.enqueue("urgent", **SELECTED)
    assert burst(local.path, url)[:2] == (0, {"forwarded": 1, "dead": 0})
    reader = opened(url).reader()
    with take(reader) as message:
        assert {name: getattr(message, name) for name in SELECTED} == SELECTED
    assert drain(reader) == ["plain"]


def test_a_tenant_for_which_nats_has_no_room_is_left_off(local, url, opened, burst):
    local.enqueue(bytes(2**20 - 1000), tenant="é" * 512)
    assert burst(local.path, url)[:2] == (0, {"forwarded": 1, "dead": 0})
    assert [record.tenant for record in opened(url).replay()] == [None]


def test_an_import_names_the_line_whose_tenant_nats_cannot_keep(url, opened):
    lines = '{"value": 1, "priority": 3}\n{"value": 2, "tenant": "acme"}'
    assert "line 2: tenant" in sh("import", url, "--in-parts", input=lines, status=1).err
    assert counts(opened(url)) == {}


def test_kafka_gets_all_three_as_headers(local, kafka, burst):
    local.enqueue(1, **SELECTED)
    burst(local.path, f"kafka://{kafka.hosts}/jobs")
    [record] = read_kafka(kafka.hosts, "jobs")
    headers = {name: value.decode() for name, value in record.headers()}
    expected = ["7", SELECTED["tenant"], FUTURE.isoformat()]
    assert [headers[f"stowq-{name}"] for name in SELECTED] == expected


def test_a_batch_that_is_overtaken_in_an_outage_is_sent_once(local, children, kafka):
    forwarder = children.stowq("forward", local.path, f"kafka://{kafka.hosts}/jobs")
    local.enqueue(0)
    eventually(lambda: local.stats().acked)
    kafka.signal(signal.SIGSTOP)
    local.enqueue_many(range(1, 4))
    eventually(lambda: "Waiting" in forwarder.stderr)
    local.enqueue_many(Item(n, priority=1) for n in range(4, 9))
    local.complete()
    kafka.signal(signal.SIGCONT)
    assert (forwarder.wait(), counts(local)) == (0, {})
    assert sorted(json.loads(r.value()) for r in read_kafka(kafka.hosts, "jobs")) == list(range(9))


@pytest.mark.parametrize("rate", [None, "1/0.1s"])
def test_tenants_of_a_queue_that_drops_its_oldest_arrive_once_and_a_burst_outwaits_a_rate(
    tmp_path, url, opened, burst, rate
):
    with stowq.Queue(tmp_path / "q", max_items=12, overflow="drop_oldest") as queue:
        queue.limit_tenants(rate)
        queue.enqueue_many(Item(n, tenant=f"t{n % 8}") for n in range(11))
        queue.enqueue(bytes(2 << 20), tenant="t0")
        assert burst(queue.path, url)[:2] == (3, {"forwarded": 11, "dead": 1})
        assert counts(queue) == {"dead": 1}
    assert sorted(values_of(opened(url).replay())) == list(range(11))


def test_a_complete_destination_ends_it_and_nothing_is_lost(local, url, opened, burst):
    opened(url).complete()
    local.enqueue(1)
    status, _, said = burst(local.path, url)
    assert (status, "complete" in said, counts(local)) == (1, True, {"ready": 1})


def test_a_queue_on_nats_is_completed_and_its_followers_end(url):
    sh("put", url, "a", "--priority", 1, "--expires", "1d")
    sh("complete", url)
    assert sh("tail", url, "--follow", "--json").json["priority"] == 1
    assert sh("get", url, "--follow").lines == ["a"]
    assert "tenants" in sh("tenants", url, status=1).err


def test_jobs_on_nats_are_listed_and_say_why_a_command_removed_them(url):
    with stowq.Tasks(url) as app:
        task = app.task(name="nothing")(lambda: None)
        job = task.enqueue()
        follower = task.using(after=[job]).enqueue()
        assert sh("job", "list", url, "--state", "blocked", "--json").json["id"] == follower.id
        sh("stats", url, "--min-workers", 1, status=3)
        sh("cancel", url, "--all", "--yes")
        assert ("stowq cancel" in job.info().reason, follower.state) == (True, "cancelled")
