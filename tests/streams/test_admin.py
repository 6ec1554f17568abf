import json
from datetime import UTC, datetime

import pytest

import stowq
from streams.servers import answer, refusal


def test_a_new_stream_has_the_documented_defaults(server):
    created = answer(server.admin.post("/admin/streams", json={"streamId": "a.B_c-1"}), 201)
    assert answer(server.admin.get("/admin/streams")) == [created]
    assert answer(server.admin.get("/admin/streams/a.B_c-1")) == created
    assert abs(datetime.fromisoformat(created.pop("createdAt")) - datetime.now(UTC)).days == 0
    assert created == {
        "streamId": "a.B_c-1",
        "displayName": None,
        "enabled": True,
        "orderingRequired": False,
        "retentionHours": 168,
        "channelCapacity": 10_000,
        "batchMaxSize": 500,
        "batchIntervalMs": 50,
        "relayWorkerCount": 4,
        "otelEndpoint": None,
        "hasIngestKey": False,
        "hmac": None,
        "oldIngestKeyUntil": None,
        "oldHmacUntil": None,
        "keepHeaders": [],
        "dedupHeader": "Idempotency-Key",
        "dedupWindowSeconds": 86_400,
        "relays": [],
        "groups": [],
    }


def test_a_new_relay_has_the_documented_defaults(stream, receiver):
    added = stream.call("POST", "/relays", json={"endpointUrl": receiver.url, "headers": None})
    assert answer(added, 201) == {"configId": 1}
    assert stream.get()["relays"] == stream.get("/relays") == [stream.get("/relays/1")]
    assert stream.get("/relays/1") == {
        "configId": 1,
        "endpointUrl": receiver.url,
        "httpMethod": "POST",
        "headers": {},
        "timeoutMs": 15000,
        "retryAttempts": None,
        "retryBackoffMs": None,
        "backoff": "linear",
        "start": "earliest",
        "onDead": "continue",
        "filter": None,
        "circuitBreaker": True,
    }


def test_an_id_is_taken_once_whatever_its_case(server, stream):
    for name in (stream.id, stream.id.upper()):
        response = server.admin.post("/admin/streams", json={"streamId": name})
        assert "exists already" in refusal(response, 409)


def test_a_change_touches_only_the_fields_that_it_names(new_stream):
    stream = new_stream(displayName="Orders", batchMaxSize=7, hmac={"secret": "s"})
    before = stream.get()
    assert stream.change() == before
    changed = stream.change(displayName=None, retentionHours=0.5)
    assert changed == stream.get() == before | {"displayName": None, "retentionHours": 0.5}
    assert "streamId" in refusal(stream.call("PATCH", json={"streamId": "other"}), 400)


def test_a_deleted_stream_leaves_nothing_to_one_that_takes_its_id(server, stream, receiver):
    stream.relay(receiver.hang())
    stream.send(b"old")
    receiver.wait_for(1)
    answer(stream.call("DELETE"))
    assert not stream.path.exists()
    refusal(stream.post(b"lost"), 404)
    again = server.create(stream.id)
    assert (again.received, again.get("/messages"), again.get("/relays")) == (0, [], [])


@pytest.mark.parametrize(
    "stream_id",
    ["", ".", "..", "../x", "a/b", "a\\b", "a b", "a\n", "a\0", "-a", "é", "x" * 101, 7],
)
def test_an_id_that_is_no_safe_file_name_is_refused(server, stream_id):
    response = server.admin.post("/admin/streams", json={"streamId": stream_id})
    assert refusal(response, 400).startswith("streamId: ")
    assert list((server.path / "streams").iterdir()) == []


@pytest.mark.parametrize(
    "field",
    [
        {"retentionHour": 1},
        {"retentionHours": -1},
        {"retentionHours": float("nan")},
        {"retentionHours": 10**400},
        {"channelCapacity": 0},
        {"batchMaxSize": 1.5},
        {"batchIntervalMs": "50"},
        {"relayWorkerCount": True},
        {"enabled": None},
        {"displayName": "\ud800"},
        {"otelEndpoint": "no url"},
        {"ingestKey": ""},
        {"ingestKey": "line\nbreak"},
        {"hmac": {"secret": ""}},
        {"hmac": {"secret": "s", "scheme": "md5"}},
        {"hmac": {"secret": "s", "header": "a b"}},
        {"hmac": {"secret": "no base64", "scheme": "standard"}},
        {"dedupHeader": ""},
        {"dedupHeader": "Content-Type"},
        {"dedupHeader": "X-API-Key"},
        {"dedupWindowSeconds": -1},
        {"overlapSeconds": -1},
        {"keepHeaders": ["Authorization"]},
        {"keepHeaders": ["X-API-Key"]},
        {"keepHeaders": ["Content-Length"]},
    ],
    ids=lambda field: ascii(field)[:50],
)
def test_a_wrong_stream_field_is_refused_by_name(server, field):
    response = server.admin.post("/admin/streams", content=json.dumps({"streamId": "s", **field}))
    assert refusal(response, 400).startswith(*field)
    assert answer(server.admin.get("/admin/streams")) == []


@pytest.mark.parametrize(
    "field",
    [
        {"endpoint": "x"},
        {"endpointUrl": None},
        {"endpointUrl": "no url"},
        {"httpMethod": "CONNECT"},
        {"headers": {"X-A": "a\r\nX-B: b"}},
        {"headers": '{"X-A": "a\\nb"}'},
        {"headers": {"X-A\n": "a"}},
        {"headers": {"X-A": 1}},
        {"headers": {"X-A": "***"}},
        {"headers": {"Content-Length": "1"}},
        {"headers": "{oops"},
        {"headers": "[]"},
        {"timeoutMs": 0},
        {"retryAttempts": 0},
        {"retryBackoffMs": -1},
        {"start": "middle"},
        {"onDead": "stop"},
        {"signingSecret": "short"},
    ],
    ids=str,
)
def test_a_wrong_relay_field_is_refused_by_name(stream, receiver, field):
    response = stream.call("POST", "/relays", json={"endpointUrl": receiver.url, **field})
    assert refusal(response, 400).startswith(*field)
    assert stream.get("/relays") == []


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b'{"streamId": ', 400, "not JSON"),
        (b"", 400, "JSON object"),
        (b"[]", 400, "JSON object"),
        (b'{"streamId": "\xff"}', 400, "UTF-8"),
        (b"[" * 100_000, 400, "too deeply"),
        (b" " * 300_000, 413, "limit"),
    ],
    ids=["cut", "empty", "list", "no-text", "deep", "large"],
)
def test_a_body_that_is_no_json_object_is_refused(server, body, status, reason):
    assert reason in refusal(server.admin.post("/admin/streams", content=body), status)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_however_it_was_saved_or_labelled(server, encoding):
    body = '{"streamId": "s",\r\n "displayName": "é"}\r\n'.encode(encoding)
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = server.admin.post("/admin/streams", content=body, headers=headers)
    assert answer(response, 201)["displayName"] == "é"


@pytest.mark.parametrize("moment", ["2030-01-01T00:00:00", "yesterday", 5, "5"])
def test_a_replay_needs_a_time_with_a_zone(stream, receiver, moment):
    stream.relay(receiver)
    response = stream.call("POST", "/relays/1/replay", json={"from": moment})
    assert refusal(response, 400).startswith("from: ")


def test_what_is_not_there_is_404(server, stream):
    assert "no stream 'nope'" in refusal(server.admin.get("/admin/streams/nope/metrics"), 404)
    assert "no relay 7" in refusal(stream.call("DELETE", "/relays/7"), 404)
    assert "no such route" in refusal(server.admin.get("/nope"), 404)


def test_stored_messages_are_listed_in_pages(stream):
    positions = [stream.send(b"%d" % n, {"Content-Type": "text/plain"}) for n in range(4)]
    page = stream.get(f"/messages?from={positions[1]}&limit=2")
    assert [(each["position"], each["body"]) for each in page] == [
        (positions[1], "1"),
        (positions[2], "2"),
    ]
    assert page[0]["headers"] == {"content-type": "text/plain"}


def test_health_needs_no_key(server):
    health = answer(server.stranger.get("/health"))
    assert (health["status"], health["version"]) == ("healthy", stowq.__version__)
    assert datetime.fromisoformat(health["timestamp"]).tzinfo
    assert answer(server.stranger.get("/health/ready"))["status"] == "ready"
