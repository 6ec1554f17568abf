import pytest

from rig.queues import counts, drain, fill, take, values_of
from rig.waiting import eventually
from stowq import Item


@pytest.mark.twins
def test_higher_goes_first_and_equals_go_in_order(queue, reader):
    for value, priority in [("low", -100), ("a", 0), ("high", 5), ("b", 0), ("top", 100)]:
        queue.enqueue(value, priority=priority)
    messages = [take(reader) for _ in range(5)]
    assert values_of(messages) == ["top", "high", "a", "b", "low"]
    assert [message.priority for message in messages] == [100, 5, 0, 0, -100]


def test_a_batch_is_filled_in_that_order(queue, reader):
    fill(queue, [Item(n, priority=n % 3) for n in range(9)])
    assert drain(reader) == [2, 5, 8, 1, 4, 7, 0, 3, 6]
    assert counts(queue) == {}


def test_an_urgent_message_overtakes_a_backlog_that_is_being_read(queue, reader):
    fill(queue, range(50))
    take(reader).ack()
    queue.append("urgent", priority=1)
    queue.commit()
    take(reader).ack()
    assert counts(queue) == {"ready": 49}
    assert drain(reader) == list(range(1, 50))


def test_a_message_that_comes_back_keeps_its_priority(queue, reader):
    fill(queue, [Item("low", priority=-1), Item("high", priority=1)])
    high, low = take(reader), take(reader)
    queue.enqueue("plain")
    low.release()
    high.release()
    assert drain(reader) == ["high", "plain", "low"]


def test_a_delayed_message_has_its_priority_once_it_is_due(queue, reader):
    fill(
        queue, ["plain", Item("later", priority=9, delay=3600), Item("due", priority=9, delay=0.05)]
    )
    eventually(lambda: queue.stats().delayed == 1)
    assert drain(reader) == ["due", "plain"]


def test_a_keys_order_beats_priority_and_promotes_nothing(queue, reader):
    fill(queue, ["a", Item("first", key="k"), "b", Item("urgent", key="k", priority=9)])
    order = []
    for _ in range(4):
        with take(reader) as message:
            order.append(message.value)
    assert order == ["a", "first", "urgent", "b"]


def test_each_group_chooses_for_itself(open_queue):
    queue = open_queue(groups=["one", "two"])
    fill(queue, ["plain", Item("high", priority=1)])
    assert drain(queue.reader("one")) == drain(queue.reader("two")) == ["high", "plain"]


def test_what_was_taken_early_stays_settled_in_another_handle(open_queue):
    with open_queue() as queue:
        fill(queue, [Item(n, priority=n % 2) for n in range(6)])
        reader = queue.reader()
        take(reader).ack()
        take(reader).ack()
    assert drain(open_queue().reader()) == [5, 0, 2, 4]


def test_replay_is_by_position_and_a_seek_chooses_again(open_queue):
    queue = open_queue(keep=3600)
    fill(queue, [Item(n, priority=n) for n in range(3)])
    reader = queue.reader()
    assert drain(reader) == [2, 1, 0]
    assert [(record.value, record.priority) for record in queue.replay()] == [
        (0, 0),
        (1, 1),
        (2, 2),
    ]
    queue.seek("earliest")
    assert drain(reader) == [2, 1, 0]


def test_a_dead_letter_keeps_its_priority(queue, reader):
    queue.enqueue("high", priority=1)
    take(reader).reject()
    queue.enqueue("plain")
    assert [letter.priority for letter in queue.dead_letters()] == [1]
    queue.retry_dead()
    assert drain(reader) == ["high", "plain"]


def test_drop_oldest_drops_the_oldest_however_urgent(open_queue):
    queue = open_queue(max_items=3, overflow="drop_oldest")
    for n, priority in enumerate([9, 0, 5, 0]):
        queue.enqueue(n, priority=priority)
    assert drain(queue.reader()) == [2, 1, 3]


def test_max_items_counts_what_is_left(open_queue):
    queue = open_queue(max_items=2, overflow="reject")
    reader = queue.reader()
    queue.enqueue("low")
    for n in range(5):
        queue.enqueue(n, priority=1)
        take(reader).ack()
    assert drain(reader) == ["low"]


@pytest.mark.parametrize(
    ("priority", "error"),
    [
        (101, ValueError),
        (-101, ValueError),
        (2**70, ValueError),
        (1.0, TypeError),
        ("1", TypeError),
    ],
)
def test_a_bad_priority_stores_nothing(queue, priority, error):
    for store in (queue.enqueue, queue.append, Item):
        with pytest.raises(error, match="priority"):
            store("x", priority=priority)
    assert (list(queue.commit()), counts(queue)) == ([], {})
