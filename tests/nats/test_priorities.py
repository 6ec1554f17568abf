"""Priorities, which on NATS are a consumer each, and expiry and completion beside them."""

import random
from datetime import UTC, datetime, timedelta

import pytest

import stowq
from rig.jetstream import ACK_WAIT
from rig.queues import counts, drain, fill, take, values_of
from rig.waiting import DEADLINE, eventually
from stowq import Item, Retry

PAST = datetime.now(UTC) - timedelta(hours=1)


def put(queue, *priorities):
    """Each value is its priority."""
    for priority in priorities:
        queue.append(priority, priority=priority)
    return list(queue.commit())


def stored(server, stream):
    return server.api(f"STREAM.INFO.{stream}")["state"]["messages"]


@pytest.mark.parametrize(("backlog", "urgent"), [(0, 5), (-5, 0), (1, 2)])
def test_an_urgent_message_passes_a_backlog_that_stays_undelivered(
    url, opened, server, stream, backlog, urgent
):
    put(producer := opened(url), *[backlog] * 2000, urgent)
    assert take(opened(url).reader()).value == urgent
    assert sum(each["delivered"]["consumer_seq"] for each in server.consumers(stream)) == 1
    assert producer.stats().ready >= 2000


def test_a_queue_with_no_priorities_has_one_consumer_and_its_old_subjects(queue, server, stream):
    queue.enqueue(1, priority=0, expires=60)
    take(queue.reader()).ack()
    assert len(server.consumers(stream)) == 1
    assert len(server.api(f"STREAM.INFO.{stream}")["config"]["subjects"]) == 1


def test_a_waiting_reader_hears_of_a_priority_that_another_process_brings(url, opened, children):
    reader = opened(url).reader()
    assert reader.try_recv() is None
    children.python("import sys, stowq; stowq.nats.Queue(sys.argv[1]).enqueue(1, priority=-7)", url)
    assert take(reader).priority == -7


def test_what_an_open_pull_brought_does_not_go_before_a_higher_priority(queue):
    reader = queue.reader()
    put(queue, 1)
    take(reader).ack()
    queue.enqueue("first", priority=1, delay=0.2)
    take(reader).ack()  # The wait has left a pull open on priority 0.
    put(queue, 0, 1)
    assert values_of([take(reader), take(reader)]) == [1, 0]


def test_empty_priorities_cost_no_pull_each(queue, monkeypatch):
    put(queue, *range(1, 21))
    reader = queue.reader()
    drain(reader)
    put(queue, *[0] * 21)
    take(reader).ack()
    asked, send = [], (connection := queue._inner.get().storage.connection).send

    def counting(subject, *rest):
        asked.append(subject)
        return send(subject, *rest)

    monkeypatch.setattr(connection, "send", counting)
    for _ in range(20):
        take(reader).ack()
    assert 20 <= sum("MSG.NEXT" in subject for subject in asked) < 100


def test_pruning_spares_an_old_message_of_a_low_priority(url, opened, server, stream):
    queue = opened(url, dedup_window=0)
    put(queue, 1, 1, -1, 0, 1)
    reader = queue.reader()
    for _ in range(4):
        take(reader).ack()
    queue.sync()
    assert stored(server, stream) == 3
    assert drain(reader) == [-1]
    queue.sync()
    assert stored(server, stream) == 0
    put(queue, -1, 1)
    assert drain(reader) == [1, -1]


def test_a_prune_gives_way_to_a_priority_that_it_did_not_know_of(url, opened, monkeypatch):
    queue, other = opened(url, dedup_window=0), opened(url)
    reader = queue.reader()
    fill(queue, [0])
    take(reader).ack()
    collector = queue._inner.get().collector

    async def overtaken(ledgers):
        """As if the only known consumer had just passed a new priority's first message."""
        await other._inner.get().store([other._inner.encoder.prepare(1, priority=1)], None)
        return 3

    async def keeps_nothing(time, span):
        return 3

    monkeypatch.setattr(collector, "_settled_below", overtaken)
    monkeypatch.setattr(collector._storage.stream, "first_since", keeps_nothing)
    queue.sync()
    assert drain(reader) == [1]


def test_limits_count_every_priority_and_drop_the_oldest(url, opened):
    queue = opened(url, max_items=3, overflow="reject", groups=["default"])
    put(queue, 9, -9, 0)
    with pytest.raises(stowq.Full):
        queue.enqueue(5, priority=5)
    queue.configure(overflow="drop_oldest")
    put(queue, 5, 6)
    assert (drain(queue.reader()), queue.stats().dropped) == ([6, 5, 0], 2)


def test_max_age_drops_from_every_priority(url, opened):
    queue = opened(url, max_age=0.05, groups=["default"])
    put(queue, 9, -9, 0)
    eventually(lambda: queue.stats().dropped == 3)
    assert counts(queue) == {"dropped": 3}


def test_a_seek_and_a_removal_leave_no_consumer_behind(url, opened, server, stream):
    queue = opened(url, keep=60)
    put(queue, -1, 0, 1)
    reader = queue.reader()
    drain(reader)
    queue.seek("earliest")
    queue.sync()
    assert drain(reader) == [1, 0, -1]
    assert (len(server.consumers(stream)), queue.stats().acked) == (3, 6)
    reader.close()
    queue.remove_group("default")
    assert not server.consumers(stream)


def test_a_killed_holders_urgent_message_comes_back_first(url, opened, children):
    queue = opened(url, ack_wait=ACK_WAIT)
    put(queue, 1, 2, 3, 4, 5)
    holder = children.python(
        "import sys, stowq\n"
        "held = stowq.nats.Queue(sys.argv[1]).reader().recv(); print(held.value); input()",
        url,
    )
    holder.expect("5")
    reader = queue.reader()
    assert drain(reader) == [4, 3, 2, 1]
    holder.kill()
    message = take(reader)
    assert (message.value, message.attempt) == (5, 2)


def test_a_lost_change_of_the_streams_subjects_is_made_again(queue, server, stream):
    before = server.api(f"STREAM.INFO.{stream}")["config"]
    put(queue, 1)
    assert "error" not in server.api(f"STREAM.UPDATE.{stream}", before)
    put(queue, 1)
    assert drain(queue.reader()) == [1, 1]


@pytest.mark.parametrize("seed", range(3))
def test_order_and_counts_follow_a_model(url, opened, seed):
    queue, choose = opened(url, dedup_window=0), random.Random(seed)
    reader = queue.reader(retry=Retry(attempts=None, delay=0))
    priorities = [0, *choose.sample(range(-100, 101), 1 + 2 * seed)]
    ready, held, dead, delayed, acked = {}, {}, {}, set(), 0
    for _ in range(120):
        match choose.choice(["put"] * 4 + ["take"] * 3 + ["settle"] * 3 + ["other"]):
            case "put":
                priority = choose.choice(priorities)
                ready[queue.enqueue(priority, priority=priority)] = priority
            case "take":
                batch = reader.recv_many(choose.randint(1, 3), timeout=DEADLINE if ready else 0)
                assert batch.values == sorted(ready.values(), reverse=True)[: len(batch)]
                held |= {each.position: each for each in batch}
                assert [ready.pop(at) for at in batch.positions] == batch.values
            case "settle" if held:
                message = held.pop(choose.choice(list(held)))
                way = choose.choice(["ack", "ack", "release", "nack", "reject"])
                getattr(message, way)()
                acked += way == "ack"
                if way != "ack":
                    (dead if way == "reject" else ready)[message.position] = message.value
            case "other":
                delayed.add(queue.enqueue(0, priority=choose.choice(priorities), delay=3600))
                assert queue.retry_dead() == len(dead)
                ready, dead = ready | dead, {}
                if choose.random() < 0.7:
                    position = choose.choice([*ready, *delayed])
                    assert queue.cancel(position)
                    ready.pop(position, None)
                    delayed.discard(position)
                queue.sync()
        model = {"ready": ready, "in_flight": held, "dead": dead, "delayed": delayed}
        expected = {state: len(each) for state, each in model.items() if each}
        eventually(lambda expected=expected: counts(queue) == expected)
    stats = queue.stats()
    assert stats.acked == acked
    assert stats.floor <= min([*ready, *held, *delayed], default=stats.tip)
    assert [each.position for each in queue._inner.pending("ready", 0, 1000)] == sorted(ready)
    for state, positions in {"ready": ready, "held": held, "delayed": delayed}.items():
        assert {queue._inner.progress(at).state for at in positions} <= {state}


def test_an_acked_message_between_held_ones_of_other_priorities_is_settled(queue):
    positions = put(queue, 1, -1, 1, 1, 0)
    messages = {each.position: each for each in queue.reader().recv_many(4, linger=DEADLINE)}
    messages[positions[2]].ack()
    states = ["held", "ready", "settled", "held", "held"]
    eventually(lambda: [queue._inner.progress(at).state for at in positions] == states)


def test_expired_messages_give_back_their_room_with_no_reader(url, opened):
    queue = opened(url, max_bytes="20kB", overflow="reject", groups=["default"])
    for priority in [0, 1] * 20:
        queue.enqueue(bytes(1000), priority=priority, expires=PAST)
    assert (counts(queue), queue.stats().expired) == ({}, 40)
    assert (queue.reader().try_recv(), queue.stats().expired) == (None, 40)


def test_a_job_that_expires_is_delivered_for_its_outcome_to_be_stored(url):
    with stowq.Tasks(url) as app:
        queue = app._registry.store.backend.queue("default")
        swept, delivered, early = (
            queue.enqueue(0, priority=1, expires=PAST),
            queue.enqueue(1, delay=3600, expires=0.05),
            queue.enqueue(2, priority=-1, delay=3600, expires=7200),
        )
        assert swept in [each.position for each in queue._inner.expired(10)]
        assert queue._inner.expire([swept, early]) == 1
        message = take(reader := queue.reader())
        assert message.position == delivered
        assert queue._inner.is_expired(message)
        assert queue._inner.expire([delivered]) == 1
        eventually(lambda: queue._inner.progress(delivered).state == "settled")
        assert (reader.try_recv(), counts(queue)) == (None, {"delayed": 1})
        assert (queue.stats().expired, queue.stats().acked) == (2, 0)


def test_tenants_are_refused_and_store_nothing(queue):
    for call in (
        lambda: queue.enqueue(1, tenant="acme"),
        lambda: queue.append(1, tenant="acme"),
        lambda: fill(queue, [0, Item(1, tenant="acme")]),
        lambda: queue._inner.prepare_raw([("bytes", Item(b"", tenant="acme"))]),
        lambda: queue.limit_tenants(concurrency=1),
        queue.tenants,
    ):
        with pytest.raises(stowq.Unsupported, match="queue of its own"):
            call()
    assert (list(queue.commit()), queue.stats().enqueued) == ([], 0)


def test_a_complete_queue_refuses_any_client_and_gets_its_size_limit_back(queue, server, stream):
    def limit():
        return server.api(f"STREAM.INFO.{stream}")["config"]["max_msg_size"]

    config = server.api(f"STREAM.INFO.{stream}")["config"]
    server.api(f"STREAM.UPDATE.{stream}", config | {"max_msg_size": 5000})
    put(queue, 0, 1)
    queue.complete()
    queue.complete()
    for write in (queue.enqueue, queue.append, lambda value: queue.enqueue(value, priority=2)):
        with pytest.raises(stowq.Closed, match="reopen"):
            write(1)
    with pytest.raises(stowq.Unsupported, match="reopen"):
        queue.retry_dead()
    assert [message.ack() or message.value for message in queue.reader()] == [1, 0]
    assert values_of(queue.replay(follow=True)) == [0, 1]
    assert (limit(), queue.completed) == (1, True)
    queue.reopen()
    assert (limit(), queue.completed, queue.enqueue(1)) == (5000, False, 3)


@pytest.mark.parametrize("name", ["queues/mail", "topics/news/0"])
def test_a_queue_that_is_only_named_like_part_of_tasks_or_a_bus_is_plain(url, opened, name):
    queue = opened(f"{url}/{name}")
    fill(queue, [Item("late", expires=PAST), "plain", Item("urgent", priority=1)])
    assert drain(queue.reader()) == ["urgent", "plain"]


def test_a_reader_of_a_complete_queue_does_not_keep_counting_its_delayed_messages(
    queue, server, stream, monkeypatch
):
    position, reader = queue.enqueue("later", delay=3600), queue.reader()
    eventually(lambda: reader.try_recv() or server.consumers(stream)[0]["num_ack_pending"])
    queue.complete()
    counted, stats = [], (groups := queue._inner.get().groups).stats
    monkeypatch.setattr(groups, "stats", lambda ledger: counted.append(1) or stats(ledger))
    assert [reader.try_recv() for _ in range(20)] == [None] * 20
    assert len(counted) < 10  # The collector counts too, now and then.
    assert queue.cancel(position)
    with pytest.raises(stowq.Closed):
        reader.recv(DEADLINE)


def test_a_partition_of_a_topic_refuses_a_priority(url, opened):
    with stowq.Bus(url) as bus:
        bus.topic("news.eu", partitions=1).publish(1)
    with pytest.raises(ValueError, match="part of a topic"):
        opened(f"{url}/topics/news.eu/0").enqueue(2, priority=1)
