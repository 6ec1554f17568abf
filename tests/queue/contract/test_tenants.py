import time

import pytest

from rig.queues import counts, drain, fill, take, take_several, values_of
from stowq import Item


def of(tenant, count, **options):
    return [Item(f"{tenant or '-'}{n}", tenant=tenant, **options) for n in range(count)]


@pytest.mark.twins
def test_tenants_take_turns_each_oldest_first(queue, reader):
    fill(queue, of("a", 4) + of("b", 1) + of(None, 2))
    messages = take_several(reader, 7)
    assert values_of(messages) == ["a0", "b0", "-0", "a1", "-1", "a2", "a3"]
    assert [message.tenant for message in messages[:3]] == ["a", "b", None]


def test_a_batch_is_shared_among_them(queue, reader):
    fill(queue, of("a", 3) + of("b", 2))
    assert drain(reader) == ["a0", "b0", "a1", "b1", "a2"]


def test_a_late_tenant_waits_for_one_turn_at_most(queue, reader):
    fill(queue, of("large", 100))
    take_several(reader, 10)
    fill(queue, of("small", 1))
    assert "small0" in values_of(take_several(reader, 2))


def test_the_turn_is_kept_between_handles(open_queue):
    with open_queue() as queue:
        fill(queue, of("a", 3) + of("b", 3))
    order = []
    for _ in range(6):
        with open_queue() as queue, take(queue.reader()) as message:
            order.append(message.value)
    assert order == ["a0", "b0", "a1", "b1", "a2", "b2"]


def test_priority_comes_before_turns(queue, reader):
    fill(queue, of("a", 2) + of("b", 2, priority=1) + of("c", 1, priority=1))
    assert drain(reader) == ["b0", "c0", "b1", "a0", "a1"]


def test_a_tenant_with_one_key_does_not_keep_the_turn(queue, reader):
    fill(queue, of("a", 4, key="k") + of("b", 4))
    first, *others = take_several(reader, 3)
    assert values_of([first, *others]) == ["a0", "b0", "b1"]
    first.ack()
    order = []
    for _ in range(5):
        with take(reader) as message:
            order.append(message.value)
    assert order == ["a1", "b2", "a2", "b3", "a3"]


def test_each_tenant_is_counted(queue, reader):
    fill(queue, of("a", 3) + of(None, 1) + of("b", 1, delay=3600) + of("done", 1, priority=1))
    take(reader).ack()
    take(reader)
    tenants = queue.tenants()
    assert {name: (it.ready, it.delayed, it.in_flight) for name, it in tenants.items()} == {
        None: (1, 0, 0),
        "a": (2, 0, 1),
        "b": (0, 1, 0),
    }
    assert tenants["a"].oldest_age >= 0 and tenants["b"].oldest_age is None


def test_a_plain_backlog_is_one_tenant(queue):
    assert queue.tenants() == {}
    fill(queue, range(3))
    assert {name: it.ready for name, it in queue.tenants().items()} == {None: 3}


def test_concurrency_passes_over_a_tenant_until_it_settles_one(queue, reader):
    queue.limit_tenants(concurrency=2)
    fill(queue, of("a", 4) + of("b", 1))
    held = reader.recv_many(10, timeout=0)
    assert held.values == ["a0", "b0", "a1"]
    assert reader.try_recv() is None
    assert counts(queue) == {"ready": 2, "in_flight": 3}
    held[0].nack(delay=3600)
    assert take(reader).value == "a2"
    assert reader.try_recv() is None
    held[2].ack()
    assert (take(reader).value, queue.stats().ready) == ("a3", 0)


def test_what_is_held_counts_towards_a_new_limit(queue, reader):
    fill(queue, of("a", 3))
    first = take(reader)
    queue.limit_tenants(concurrency=1)
    assert reader.try_recv() is None
    first.ack()
    assert take(reader).value == "a1"
    queue.limit_tenants()
    assert take(reader).value == "a2"


def test_a_rate_is_stored_and_holds_for_each_tenant(open_queue):
    with open_queue() as queue:
        queue.limit_tenants(rate="2/h")
        fill(queue, of("a", 3) + of(None, 3))
        assert drain(queue.reader()) == ["a0", "-0", "a1", "-1"]
    queue = open_queue()
    fill(queue, of("b", 1))
    assert drain(queue.reader()) == ["b0"]
    assert counts(queue) == {"ready": 2}


@pytest.mark.twins
def test_a_waiting_reader_goes_on_as_the_rate_allows(queue, reader):
    queue.limit_tenants(rate="1/0.05s")
    fill(queue, of("a", 4))
    start = time.time()
    assert values_of(take_several(reader, 4)) == ["a0", "a1", "a2", "a3"]
    assert time.time() - start >= 0.15


def test_limits_belong_to_one_group(open_queue):
    queue = open_queue(groups=["slow", "fast"])
    queue.limit_tenants(rate="1/h", group="slow")
    fill(queue, of("a", 2))
    assert (drain(queue.reader("slow")), drain(queue.reader("fast"))) == (["a0"], ["a0", "a1"])


@pytest.mark.parametrize(
    ("tenant", "error"),
    [("", ValueError), ("é" * 513, ValueError), (17, TypeError)],
    ids=["empty", "huge", "number"],
)
def test_a_bad_tenant_stores_nothing(queue, tenant, error):
    for store in (queue.enqueue, queue.append, Item):
        with pytest.raises(error, match="tenant"):
            store("x", tenant=tenant)
    assert (list(queue.commit()), counts(queue)) == ([], {})


@pytest.mark.parametrize(
    "limits", [{"rate": "fast"}, {"rate": "0/s"}, {"rate": "5/0s"}, {"concurrency": 0}], ids=str
)
def test_a_bad_limit_is_refused(queue, limits):
    with pytest.raises(ValueError, match=next(iter(limits))):
        queue.limit_tenants(**limits)
