import gzip
import json

import pytest

from streams.receivers import in_turn
from streams.servers import answer, refusal

ANY = {"type": "x"}
LARGE = "." * 2**21


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


@pytest.mark.parametrize(
    ("fields", "picked", "left"),
    [
        (
            {"type": "invoice.*", "data": {"status": "paid"}},
            [{"type": "invoice.", "data": {"status": "paid", "more": 1}}],
            [{"type": "invoice.x"}, {"type": "invoiceXx", "data": {"status": "paid"}}, {"data": 1}],
        ),
        (
            {"data.status": ["paid", "v*d*d"]},
            [{"data": {"status": "voided"}}, {"data.status": "paid"}, {"data": {"status": "vdd"}}],
            [{"data": {"status": each}} for each in ("Paid", "unpaid", "vd", None, {"paid": 1})],
        ),
        ({"a": "ab*ba"}, [{"a": "abba"}], [{"a": "aba"}]),
        ({"n": [1, None]}, [{"n": 1}, {"n": 1.0}, {"n": None}], [{"n": True}, {"n": "1"}, {}]),
        ({"n": True}, [{"n": True}], [{"n": 1}]),
        ({"n": "*"}, [{"n": 0}, {"n": ""}, {"n": {}}], [{"n": None}, {"m": 1}]),
        ({"n": "a\\*"}, [{"n": "a*"}], [{"n": "ab"}]),
        (
            {"labels.name": "bug"},
            [{"labels": [{"name": "ui"}, {"name": ["bug"]}]}],
            [{"labels": []}, {"labels": ["bug"]}],
        ),
        (ANY, [b'\xef\xbb\xbf{"type": "x"}'], [b"", b"type=x", b"\xff", b'"x"', b'{"type": "x"']),
        (
            {"data.type": "x"},
            [{"rest": [LARGE], "data": {"rest": LARGE, **ANY}}],
            [{"data": {"type": LARGE}}, {"rest": LARGE}, LARGE.encode()],
        ),
        ({"a": "*a*a*a*a*a*a*b*"}, [{"a": "a" * 500_000 + "b"}], [{"a": "a" * 500_000}]),
    ],
    ids=[
        "nested",
        "dotted",
        "ends",
        "numbers",
        "true",
        "any",
        "star",
        "arrays",
        "no-json",
        "large",
        "stars",
    ],
)
def test_a_filter_picks_by_fields_of_the_body(stream, receiver, fields, picked, left):
    stream.relay(receiver, filter={"body": fields})
    for body in left + picked:
        stream.send(encoded(body))
    stream.wait_for(relayed=len(picked), filtered=len(left), ready=0, delayed=0, dead=0)
    assert sorted(receiver.bodies) == sorted(map(encoded, picked))


def test_a_filter_picks_by_kept_headers_in_order_and_can_change(new_stream, receiver):
    stream = new_stream(keepHeaders=["X-GitHub-Event"], orderingRequired=True)
    chosen = {"headers": {"X-GitHub-Event": ["push", "pull_*"]}}
    stream.relay(receiver, filter=chosen)
    assert stream.get("/relays/1")["filter"] == chosen
    stream.send(b"none")
    for event in (b"push", b"issues", b"pull_request", b"pushed"):
        stream.send(event, {"x-github-event": event})
    stream.wait_for(relayed=2, filtered=3)
    assert (stream.metric("filtered_total"), stream.get("/metrics")["totalMessagesRelayed"]) == (
        3,
        2,
    )
    answer(stream.call("PATCH", "/relays/1", json={"filter": None}))
    stream.send(b"any")
    stream.wait_for(relayed=3, filtered=3)
    assert receiver.bodies == [b"push", b"pull_request", b"any"]


def test_a_filters_header_must_be_kept(new_stream, receiver):
    stream = new_stream(keepHeaders=["X-A"])
    stream.relay(receiver, filter={"headers": {"X-A": "1", "Content-Type": "*"}})
    other = {"endpointUrl": receiver.url, "filter": {"headers": {"X-B": "1"}}}
    for method, route, fields in [
        ("POST", "/relays", other),
        ("PATCH", "/relays/1", other),
        ("PATCH", "", {"keepHeaders": []}),
    ]:
        assert "keepHeaders" in refusal(stream.call(method, route, json=fields), 409)


@pytest.mark.parametrize(
    ("body", "headers", "reason"),
    [
        (b'{"type":' * 100_000 + b"1" + b"}" * 100_000, {}, "too deeply"),
        (b'{"a":' * 400_000 + b"1" + b"}" * 400_000, {}, "too deeply"),
        (encoded({"type": [0] * 500_000}), {}, "too large"),
        (encoded({"type": [0] * 250_000}), {}, "too large"),
        (gzip.compress(encoded(ANY)), {"Content-Encoding": "gzip"}, "Content-Encoding"),
        (b'{"type": "x", "n": %s}' % (b"1" * 5000), {}, "digits"),
        (encoded({**ANY, "cut": "\ud83d", "rest": LARGE}), {}, "strict JSON"),
    ],
    ids=["deep", "deep-and-large", "array-bytes", "array-steps", "gzip", "number", "half-a-pair"],
)
def test_a_body_that_cannot_be_judged_is_a_dead_letter(stream, receiver, body, headers, reason):
    stream.relay(receiver, filter={"body": ANY})
    stream.send(body, headers)
    stream.send(encoded(ANY))
    assert reason in stream.failures()[0]
    stream.wait_for(relayed=1, filtered=0)


def test_a_probe_is_a_message_that_the_filter_picks(stream, new_receiver):
    receiver = new_receiver(in_turn(*[500] * 10))
    stream.send_lines([encoded({"type": "xy"[n % 2]}) for n in range(60)])
    stream.relay(receiver, filter={"body": ANY}, retryAttempts=20, retryBackoffMs=20)
    stream.wait_for(relayed=30, filtered=30)
    assert set(receiver.bodies) == {encoded(ANY)}


@pytest.mark.parametrize(
    "wrong",
    [
        "push",
        {"type": "x"},
        {"headers": {"X-A": 1}},
        {"body": {"a": []}},
        {"body": {"a": {}}},
        {"body": {"a": [["x"]]}},
        {"body": {"a": float("inf")}},
        {"body": {"a": "\ud800"}},
        {"body": {'"': 1}},
        {"body": {"a": "x" * 257}},
        {"body": {"a": "*" * 9}},
        {"body": {"a": list(range(201))}},
        {"body": {str(n): 1 for n in range(51)}},
        {"body": {".".join("a" * 11): 1}},
    ],
    ids=lambda wrong: ascii(wrong)[:30],
)
def test_a_wrong_filter_is_refused(stream, receiver, wrong):
    fields = json.dumps({"endpointUrl": receiver.url, "filter": wrong})
    assert refusal(stream.call("POST", "/relays", content=fields), 400).startswith("filter")
