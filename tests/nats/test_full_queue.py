"""Writes to a queue with limits, and writes that a `close` could not make."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import stowq
from rig import jetstream
from rig.queues import counts, drain, values_of
from stowq.nats._client.connection import Connection


@pytest.mark.parametrize("kind", [jetstream.Server, jetstream.Cluster])
def test_a_repeat_needs_no_room_and_a_refused_id_is_still_new(request, opened, kind):
    url = f"{jetstream.shared(request.config, kind).url}/{jetstream.new_name()}"
    queue = opened(url, max_items=1, overflow="reject")
    first = queue.enqueue("a", dedup_id="a")
    assert queue.enqueue("again", dedup_id="a") == first
    with pytest.raises(stowq.Full):
        queue.enqueue("b", dedup_id="b")
    assert drain(queue.reader()) == ["a"]
    second = queue.enqueue("b", dedup_id="b")
    assert (queue.enqueue("again", dedup_id="b"), counts(queue)) == (second, {"ready": 1})


@pytest.mark.parametrize("max_items", [1, 100])
def test_a_write_whose_answer_is_lost_is_stored_once(url, opened, monkeypatch, max_items):
    queue, ask, lost = (
        opened(url, max_items=max_items, overflow="reject"),
        Connection.request_once,
        [],
    )

    async def lose_one_answer(connection, requests):
        replies = await ask(connection, requests)
        if not lost and requests and requests[0][1] == b"once":
            lost.extend(replies)
            return [None]
        return replies

    monkeypatch.setattr(Connection, "request_once", lose_one_answer)
    position = queue.enqueue(b"once")
    assert lost
    assert [(each.position, each.value) for each in queue.replay()] == [(position, b"once")]


def test_no_close_returns_over_a_write_that_another_threads_close_lost(url, opened):
    queue = stowq.nats.Queue(url, max_items=1, overflow="reject")
    queue.enqueue("fills it")
    queue.append("lost")
    with ThreadPoolExecutor(1) as other:
        assert isinstance(other.submit(queue.close).exception(), stowq.Full)
    with pytest.raises(stowq.Full):
        queue.close()
    assert values_of(opened(url).replay()) == ["fills it"]


@pytest.mark.parametrize("call", ["commit", "sync"])
def test_a_write_that_another_threads_commit_could_not_make_is_still_owed(url, opened, call):
    queue = opened(url, max_items=1, overflow="reject")
    queue.enqueue("fills it")
    queue.append("owed")
    with ThreadPoolExecutor(1) as other:
        assert isinstance(other.submit(queue.commit).exception(), stowq.Full)
    with pytest.raises(stowq.Full):
        getattr(queue, call)()
    queue.configure(max_items=None)
    getattr(queue, call)()
    assert values_of(queue.replay()) == ["fills it", "owed"]


def test_an_append_that_a_close_overtakes_is_refused(url, monkeypatch):
    queue = stowq.nats.Queue(url)
    monkeypatch.setattr("stowq.nats._queue.writer.Writer.check_size", lambda *_: queue.close())
    with pytest.raises(stowq.Closed):
        queue.append("too late")
