"""Ingest stores a repeated request once."""

import json
from concurrent.futures import ThreadPoolExecutor

import stowq
from rig.waiting import eventually
from streams.servers import Stream, answer, numbered, refusal

KEYED = {"Idempotency-Key": "order-17"}


def test_a_repeat_gets_the_first_answer_and_is_relayed_once(new_stream, receiver):
    stream, other = new_stream(), new_stream()
    stream.relay(receiver)
    stream.send(b"before")
    first = stream.send(b"first", KEYED)
    assert stream.send(b"again", KEYED) == first
    for body, key in [
        (b"other", "order-18"),
        (b"blank", ""),
        (b"blank", ""),
        (b"odd", b"\xff" * 9000),
    ]:
        stream.send(body, {"Idempotency-Key": key})
    other.send(b"elsewhere", KEYED)
    stream.wait_for(relayed=6)
    assert (stream.received, other.received) == (6, 1)
    assert b"again" not in [each.body for each in receiver.deliveries]


def test_a_stream_may_name_another_header(new_stream):
    stream = new_stream(dedupHeader="X-GitHub-Delivery")
    for headers in [{"x-github-delivery": "order-17"}, KEYED] * 2:
        stream.send(b"1", headers)
    assert stream.received == 3
    assert stream.change(dedupHeader=None)["dedupHeader"] == "Idempotency-Key"
    assert stream.send(b"1", KEYED) == stream.send(b"1", KEYED)
    assert stream.received == 4


def test_a_refused_request_does_not_use_its_key_up(server, stream):
    refusal(server.stranger.post(stream.ingest, content=b"1", headers=KEYED), 401)
    refusal(stream.post(b"{", KEYED, "/batch"), 400)
    stream.send_lines([b"{}"], KEYED)
    stream.send(b"1", KEYED)
    assert stream.received == 2


def test_a_key_is_forgotten_after_the_window(new_stream):
    stream = new_stream(dedupWindowSeconds=0)
    first, last = stream.send(b"1", KEYED), stream.send(b"1", KEYED)
    assert first != last
    stream.change(dedupWindowSeconds=3600)
    assert stream.send(b"1", KEYED) == last
    stream.change(dedupWindowSeconds=1)
    eventually(lambda: stream.send(b"1", KEYED) != last)


def test_a_batch_is_a_repeat_as_a_whole_or_not_at_all(stream):
    first = stream.send_lines(numbered(12), KEYED)
    assert stream.send_lines(numbered(12), KEYED) == first
    assert stream.received == 12
    stream.send_lines(numbered(13), KEYED)
    stream.send(b"alone", KEYED)
    assert stream.received == 12 + 13 + 1


def test_the_lines_of_a_batch_are_not_repeats_to_the_next_stream(server, new_stream):
    source, target = new_stream(keepHeaders=["Idempotency-Key"]), new_stream(ingestKey="next")
    fields = {"endpointUrl": server.url + target.ingest, "headers": {"X-API-Key": "next"}}
    answer(source.call("POST", "/relays", json=fields), 201)
    source.send_lines(numbered(3), KEYED)
    source.wait_for(relayed=3)
    assert target.received == 3


def test_servers_that_race_store_each_key_once_and_remember_it_after_a_kill(serve):
    first, second = serve(), serve()
    streams = [first.create("shared"), Stream(second, "shared")]

    def send_all(stream):
        return [stream.send(b"1", {"Idempotency-Key": str(n)}) for n in range(50)]

    with ThreadPoolExecutor(2) as threads:
        positions, seen_by_other = threads.map(send_all, streams)
    assert positions == seen_by_other
    first.child.kill()
    second.child.kill()
    later = Stream(serve(), "shared")
    assert send_all(later) == positions
    assert later.received == 50


def test_a_key_outlasts_its_message(serve):
    stream = serve().create("brief", retentionHours=0)
    position = stream.send(b"1", KEYED)

    def is_deleted():
        stream.send(bytes(2**18))
        answer(stream.call("POST", "/cleanup"))
        with stowq.Queue(stream.path) as queue, queue.replay() as records:
            return position not in [each.position for each in records]

    eventually(is_deleted)
    stream.server.stop()
    assert Stream(serve(), "brief").send(b"1", KEYED) == position


def test_a_stream_from_before_these_fields_remembers_for_a_day(serve):
    stream = serve().create("old")
    stream.server.stop()
    settings = json.loads((file := stream.server.path / "streams.json").read_text())
    del settings["streams"]["old"]["dedupHeader"], settings["streams"]["old"]["dedupWindowSeconds"]
    file.write_text(json.dumps(settings))
    with stowq.Queue(stream.path, dedup_window=86_400) as queue:
        queue.configure(dedup_window=300)
        stream = Stream(serve(), "old")
        assert stream.send(b"1", KEYED) == stream.send(b"1", KEYED)
        eventually(lambda: queue.options["dedup_window"] == 86_400)


def test_the_command_sets_the_streams_window(server, stream, children):
    children.stowq("configure", server.path, "--stream", stream.id, "--dedup-window", "2h").finish()
    assert stream.get()["dedupWindowSeconds"] == 7200


def test_repeats_are_counted_over_all_servers(serve):
    first = serve().create("s")
    second = Stream(serve(), "s")
    for stream, key in [(first, "a"), (second, "a"), (second, "b"), (second, "b"), (first, "")]:
        stream.send(b"1", {"Idempotency-Key": key})
    for _ in range(2):
        first.send_lines([b"1", b"2"], {"Idempotency-Key": "batch"})
    eventually(lambda: first.get("/stats")["repeats"] == 3)
    assert 'stowq_stream_repeats_total{stream="s"} 3.0' in first.server.admin.get("/metrics").text
