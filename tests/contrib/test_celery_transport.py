"""The transport, through kombu and a client's Celery. No worker runs."""

import os
import threading
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import kombu
import pytest
from kombu import Exchange, Queue

import stowq
from rig import users
from rig.celery_app import make_app
from rig.tracing import SYNCS, Tracer
from rig.waiting import DEADLINE, eventually


@pytest.fixture
def path(tmp_path):
    return tmp_path / "celery"


@pytest.fixture
def connection(path):
    with connect(path) as opened:
        yield opened


def connect(path, **options):
    return kombu.Connection(f"stowq://{path}", transport_options=options)


def send(connection, value, queue="mail", **options):
    connection.Producer().publish(value, routing_key=queue, **options)


def take(connection, queue="mail", no_ack=False):
    return Queue(queue)(connection.default_channel).get(
        no_ack=no_ack, accept=["json", "text/plain"]
    )


def take_all(connection, queue="mail"):
    return [each.payload for each in iter(lambda: take(connection, queue, no_ack=True), None)]


def stats(path, queue="mail"):
    with stowq.Queue(path / "queues" / queue, create=False) as opened:
        return opened.stats()


def temporary_queues(path):
    return list(path.glob("run/queues/*"))


def test_exchanges_route_by_the_bindings_of_a_process_that_has_gone(path, children, connection):
    children.python(
        """
        import sys, stowq.contrib.celery
        from kombu import Connection, Exchange, Queue
        channel = Connection(f"stowq://{sys.argv[1]}").channel()
        for kind, keys in [("direct", "a b"), ("topic", "a.* #"), ("fanout", "x y")]:
            for number, key in enumerate(keys.split()):
                Queue(f"{kind}{number}", Exchange(kind, kind), key)(channel).declare()
        """,
        path,
    ).finish()
    for exchange in ("direct", "topic", "fanout", "dir"):
        for key in ("a", "a.b"):
            connection.Producer().publish(key, exchange=exchange, routing_key=key)
    names = [f"{kind}{number}" for kind in ("direct", "topic", "fanout") for number in (0, 1)]
    both = ["a", "a.b"]
    assert [take_all(connection, name) for name in names] == [["a"], [], ["a.b"], both, both, both]


def test_a_queue_that_is_unbound_or_deleted_gets_no_more(connection):
    exchange = Exchange("news", "fanout")
    queues = [Queue(name, exchange)(connection.default_channel) for name in "abc"]
    for each in queues:
        each.declare()
    connection.Producer().publish(1, exchange="news")
    queues[0].unbind_from(exchange)
    queues[1].delete()
    connection.Producer().publish(2, exchange="news")
    assert [take_all(connection, name) for name in "abc"] == [[1], [], [1, 2]]


@pytest.mark.parametrize("name", ["../../out", ".", "a/b", "é" * 300])
def test_any_name_is_a_queue_inside_the_directory(path, connection, name):
    send(connection, 1, name)
    assert take_all(connection, name) == [1]
    assert (os.listdir(path.parent), len(os.listdir(path / "queues"))) == (["celery"], 1)


def test_bytes_and_rich_headers_come_back_as_they_were(connection):
    headers = {"at": datetime(2030, 1, 1, tzinfo=UTC), "who": uuid4()}
    send(connection, bytes(range(256)), headers=headers)
    message = take(connection)
    assert (message.body, message.headers) == (bytes(range(256)), headers)


@pytest.mark.parametrize(
    ("options", "order"),
    [({}, [None, 1, 2, 9, 255]), ({"priority_order": "rabbitmq"}, [255, 9, 2, 1, None])],
)
def test_priorities_go_as_on_redis_or_as_on_rabbitmq(path, options, order):
    with connect(path, **options) as connection:
        for priority in (2, 255, None, 9, 1):
            send(connection, [priority], priority=priority)
        assert [priority for [priority] in take_all(connection)] == order


@pytest.mark.parametrize(("strategy", "order"), [("round_robin", "abab"), ("priority", "aabb")])
def test_queues_take_turns_or_go_in_their_order(path, strategy, order):
    got = []
    with connect(path, queue_order_strategy=strategy) as connection:
        for name in "aabb":
            send(connection, [name], name)
        with connection.Consumer([Queue("a"), Queue("b")], on_message=got.append):
            for _ in order:
                connection.drain_events(timeout=DEADLINE)
    assert "".join(message.payload[0] for message in got) == order


def test_an_expired_message_is_counted_and_not_delivered(path, connection):
    send(connection, 1, expiration=0)
    send(connection, 2, expiration=3600)
    assert eventually(lambda: stats(path).expired) == 1
    assert take_all(connection) == [2]


def test_rejected_and_foreign_messages_are_dead_letters_and_the_rest_flow(path, connection):
    send(connection, 1)
    with stowq.Queue(path / "queues/mail") as queue:
        queue.enqueue_many([b"\xff", {"not": "kombu's"}])
        send(connection, 2)
        take(connection).reject()
        assert take_all(connection) == [2]
        assert queue.stats().dead == 3
        queue.retry_dead([0])
    assert take_all(connection) == [1]


def test_a_message_can_be_given_back_any_number_of_times(path):
    with connect(path, attempts=2) as connection:
        send(connection, 1)
        marks = []
        for _ in range(5):
            message = take(connection)
            marks.append(message.delivery_info.get("redelivered", False))
            message.requeue()
    assert marks == [False, True, True, True, True]


def test_a_message_that_crashes_each_consumer_ends_dead(path):
    with connect(path) as connection:
        send(connection, 0)
    for _ in range(3):
        with connect(path, attempts=3) as connection, pytest.raises(ZeroDivisionError):
            connection.Consumer([Queue("mail")], callbacks=[lambda body, _: 1 / body]).consume()
            connection.drain_events(timeout=DEADLINE)
    assert (stats(path).ready, stats(path).dead) == (0, 1)


def test_a_message_stays_with_its_channel_past_a_cancel_until_that_closes(path, connection):
    send(connection, 1)
    with connect(path) as holder:
        with holder.Consumer([Queue("mail")], on_message=lambda message: None):
            holder.drain_events(timeout=DEADLINE)
        assert take(connection) is None
    assert take(connection).delivery_info["redelivered"]


def test_a_full_prefetch_waits_for_an_ack_from_any_thread(connection):
    got = []
    for number in range(3):
        send(connection, number)
    with connection.Consumer([Queue("mail")], on_message=got.append, prefetch_count=2):
        for _ in range(2):
            connection.drain_events(timeout=DEADLINE)
        with pytest.raises(TimeoutError):
            connection.drain_events(timeout=0.05)
        (thread := threading.Timer(0.05, got[0].ack)).start()
        connection.drain_events(timeout=DEADLINE)
        thread.join()
    assert [message.payload for message in got] == [0, 1, 2]


def test_a_temporary_queue_goes_when_its_process_dies(path, children, connection):
    client = children.python(
        """
        import sys, stowq.contrib.celery
        from kombu import Connection, Exchange, Queue
        connection = Connection(f"stowq://{sys.argv[1]}")
        queue = Queue("replies", Exchange("events", "fanout"), exclusive=True)
        with connection.Consumer([queue], callbacks=[lambda body, _: print(body)]):
            print("listening")
            while True:
                connection.drain_events()
        """,
        path,
    )
    client.expect("listening")
    send(connection, "by name", "replies")
    client.expect("by name")
    connection.Producer().publish("by exchange", exchange="events")
    client.expect("by exchange")
    assert len(temporary_queues(path)) == 1
    client.kill()
    connection.Producer().publish("late", exchange="events")
    send(connection, "late", "replies", delivery_mode="transient")
    send(connection, "a persistent reply", "replies", correlation_id="17")
    assert temporary_queues(path) == os.listdir(path / "queues") == []
    assert list(connection.default_channel.list_bindings()) == []


def test_a_shared_temporary_queue_goes_with_its_last_connection(path):
    queue = Queue("mail", auto_delete=True)
    with connect(path) as second:
        with connect(path) as first:
            queue(first).declare()
            queue(second).declare()
            send(first, 1)
        assert take_all(second) == [1]
    assert temporary_queues(path) == []


def test_only_a_wait_of_over_a_minute_is_stored_and_a_purge_takes_it_too(path):
    with make_app(path) as app:
        for countdown in (55, 65, 86_400):
            app.tasks["echo"].apply_async([1], countdown=countdown)
        assert (stats(path, "celery").ready, stats(path, "celery").delayed) == (1, 2)
        assert app.control.purge() == 3
        assert (stats(path, "celery").ready, stats(path, "celery").delayed) == (0, 0)


def test_an_eta_with_no_zone_is_stored_as_utc(path):
    now = datetime.now(UTC).replace(tzinfo=None)
    with make_app(path, timezone="Asia/Tokyo") as app:
        for seconds in (30, 120):
            app.tasks["echo"].apply_async([1], eta=now + timedelta(seconds=seconds))
    assert (stats(path, "celery").ready, stats(path, "celery").delayed) == (1, 1)


@pytest.mark.parametrize("overflow", ["reject", "block"])
def test_revoke_works_on_a_full_queue(path, overflow):
    with make_app(path) as app:
        result = app.tasks["echo"].apply_async([1], countdown=86_400)
        app.tasks["echo"].delay(2)
        with stowq.Queue(path / "queues/celery") as queue:
            queue.configure(max_items=1, overflow=overflow)
            result.revoke()
            assert (queue.stats().ready, queue.stats().delayed) == (1, 0)


def test_a_failed_sync_takes_nothing_from_the_senders_own_consumer(path, children, connection):
    send(connection, "held")
    worker = children.python(
        """
        import sys, stowq.contrib.celery
        from kombu import Connection
        connection = Connection(f"stowq://{sys.argv[1]}")
        held = connection.default_channel.basic_get("mail")
        print("holding")
        for line in sys.stdin:
            try:
                connection.Producer().publish(line.strip(), routing_key="mail")
                print("sent")
            except Exception:
                print("failed")
        """,
        path,
    )
    worker.expect("holding")
    tracer = Tracer(children, worker, SYNCS, "error=EIO")
    worker.tell("doubtful"), worker.expect("failed")
    tracer.detach()
    worker.tell("later"), worker.expect("sent")
    assert set(take_all(connection)) - {"doubtful"} == {"later"}


def test_descriptors_do_not_grow_with_the_queues_that_were_sent_to(path):
    def descriptors_after(numbers):
        for number in numbers:
            send(connection, number, f"customer-{number}")
        return len(os.listdir("/proc/self/fd"))

    with connect(path, durability="process") as connection:
        send(connection, "held")
        held = take(connection)
        before = descriptors_after(range(110))
        descriptors_after(range(110, 130))
        # A queue's upkeep runs on another thread, and has a file open for a moment.
        eventually(lambda: descriptors_after([]) <= before)
        assert take_all(connection, "customer-0") == [0]
        held.ack()
        with connection.Consumer([Queue("mail")], on_message=lambda message: message.ack()):
            (thread := threading.Timer(0.05, send, [connection, "later"])).start()
            connection.drain_events(timeout=DEADLINE)
            thread.join()
    assert (stats(path).acked, stats(path, "customer-0").tip) == (2, 1)


@pytest.mark.parametrize(
    "url",
    ["stowq://", "stowq:///", "stowq://data/celery", "stowq://u:secret@h/x", "stowq:///x?a=1"],
)
def test_a_bad_url_is_refused_with_the_right_form(path, url):
    app = make_app(path, broker_url=url, result_backend=url)
    for start in (lambda: app.connection().connect(), lambda: app.backend):
        with pytest.raises(ValueError, match="as in stowq:///srv/data/celery") as raised:
            start()
        assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "option", [{"priority_order": "up"}, {"attempts": 1}, {"durability": "no"}]
)
def test_a_bad_option_is_refused_by_name(path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        connect(path, **option).connect()


@pytest.mark.parametrize(("name", "cure"), [("a#b", "%23"), ("a?b", "%3F"), ("50%ab", "%25")])
def test_a_character_that_needs_an_escape_is_refused_with_it(tmp_path, name, cure):
    with pytest.raises(ValueError, match=cure):
        connect(tmp_path / name).connect()


def connect_again_as_another_user(path):
    with connect(path) as first:
        send(first, 1)
        os.seteuid(12345)
        connect(path).connect()


def test_a_process_that_changes_its_user_is_told_who_owns_the_directory(children):
    with users.folder(mode=0o755) as folder:
        child = children.python(connect_again_as_another_user, folder)
        assert child.wait() == 1
        assert f"{folder} belongs to user 0" in child.stderr


def test_a_url_may_escape_its_path(tmp_path):
    with kombu.Connection(f"stowq://{tmp_path}/my%20shop") as connection:
        send(connection, 1)
    assert stats(tmp_path / "my shop").ready == 1


def test_an_unwritable_directory_stops_a_worker_at_its_start(children):
    code = """
        import sys, stowq.contrib.celery
        from celery.bin.celery import celery
        celery(["--broker", f"stowq://{sys.argv[1]}/celery", "worker", "--pool=solo"])
    """
    with users.folder(mode=0o755) as folder:
        worker = users.OUTSIDER.children(children).python(code, folder, cwd="/")
        assert worker.wait() != 0
    assert "name a directory that this user may write" in worker.stderr
