"""What a refused sender is told, and what the operator sees of it."""

import asyncio
import gc
import re
import time
import weakref

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import stowq
from rig.waiting import eventually
from streams.senders import BODY, SECRET, SENDERS, digest
from streams.servers import KEY, Stream, answer, refusal


def refused(stream):
    return {reason: count for reason, count in stream.get("/stats")["refused"].items() if count}


def scraped(server, name):
    return {
        tuple(sample.labels[label] for label in sorted(sample.labels)): sample.value
        for family in text_string_to_metric_families(server.admin.get("/metrics").text)
        for sample in family.samples
        if sample.name == name and sample.value
    }


def test_no_answer_tells_a_stranger_which_streams_exist(serve):
    server = serve("--max-body", "1KiB")
    kinds = [{}, {"ingestKey": "k"}, {"hmac": {"secret": SECRET, "header": "X-Mine"}}]
    kinds += [{"hmac": {"secret": SECRET, "scheme": scheme}} for scheme in SENDERS]
    kinds += [{"hmac": {"secret": SECRET}, "enabled": False}]
    names = ["missing", *(server.create(f"s{n}", **kind).id for n, kind in enumerate(kinds))]
    wrong, large = BODY + b" ", bytes(2000)
    requests = [
        ({}, BODY, "key or signature is missing"),
        ({"X-API-Key": "a" * 64}, BODY, "key or signature is missing"),
        ({"X-Mine": "nonsense"}, large, "key or signature is missing"),
        ({"X-Hub-Signature-256": "nonsense"}, large, "signature is wrong"),
        ({"X-Mine": digest(BODY).hex()}, wrong, "signature is wrong"),
        ({"X-Mine": digest(BODY).hex()}, large, "over the limit"),
        *((sign(BODY, 0), wrong, "signature is wrong") for sign in SENDERS.values()),
        *(
            (sign(large, 0), large, "over the limit")
            for sign in (SENDERS["hex"], SENDERS["stripe"])
        ),
        *(
            (SENDERS[scheme](BODY, age), BODY, "timestamp is stale")
            for scheme in ("stripe", "standard")
            for age in (400, -400)
        ),
    ]
    for headers, body, told in requests:
        answers = set()
        for name in names:
            with server.client(None) as client:  # A body that is not read may end the connection.
                got = client.post(f"/streams/{name}/ingest", content=body, headers=headers)
            del got.headers["date"]
            got.headers.pop("connection", None)  # That depends on how soon the body came.
            answers.add((got.status_code, got.text, str(sorted(got.headers.items()))))
        assert len(answers) == 1, (headers, answers)
        assert told in answers.pop()[1], headers


def test_a_slow_body_gets_the_same_answer_from_a_stream_that_does_not_exist(serve):
    server = serve("--read-timeout", "1")
    server.create("signed", hmac={"secret": SECRET})
    head = f"Host: test\r\nContent-Length: 9\r\nX-Hub-Signature-256: {digest(BODY).hex()}\r\n\r\n"
    with server.connect() as first, server.connect() as second:
        for connection, name in [(first, "signed"), (second, "missing")]:
            connection.sendall(f"POST /streams/{name}/ingest HTTP/1.1\r\n{head}half".encode())
        assert first.recv(12) == second.recv(12) == b"HTTP/1.1 408"
    assert refused(Stream(server, "signed")) == {"tooSlow": 1}


def test_only_a_sender_that_is_no_browser_is_asked_for_a_login(server, stream):
    def challenge(headers):
        return server.stranger.post(stream.ingest, headers=headers).headers["www-authenticate"]

    assert challenge({}).startswith("Basic realm=")
    assert "Basic" not in challenge({"Origin": server.url})


def test_refusals_are_counted_by_their_true_reason(server, new_stream):
    stream = new_stream(hmac={"secret": SECRET, "scheme": "stripe"})
    for headers in [
        {},
        {"X-API-Key": "x"},
        SENDERS["stripe"](b"", 0),
        SENDERS["stripe"](BODY, 400),
    ]:
        refusal(server.stranger.post(stream.ingest, content=BODY, headers=headers), 401)
    refusal(stream.post(b"{", route="/batch"), 400)
    refusal(stream.post(b"1\n" * 100_001, route="/batch"), 413)
    stream.send(b"this one is taken")
    stream.change(enabled=False)
    refusal(stream.post(b"1"), 400)
    reasons = ["noCredential", "wrongKey", "wrongSignature", "staleTimestamp"]
    assert refused(stream) == dict.fromkeys([*reasons, "badRequest", "tooLarge", "disabled"], 1)
    assert stream.get("/metrics")["totalRequestsRefused"] == 7
    assert scraped(server, "stowq_stream_refused_total")["wrong_signature", stream.id] == 1


def test_a_flood_is_counted_by_all_servers_in_few_series_and_few_lines(serve):
    first, second = serve(), serve()
    stream = first.create("github", hmac={"secret": SECRET})
    signed, started = SENDERS["hex"](b"another body", 0), time.monotonic()
    for number in range(50):
        refusal(first.stranger.post(stream.ingest, content=BODY, headers=signed), 401)
        refusal(first.stranger.post(f"/streams/%1B[2J%0A{number}/ingest"), 401)
        refusal(first.stranger.get(f"/admin/{number}", headers={"X-API-Key": "hush"}), 401)
    most_lines = 1 + (time.monotonic() - started) // 10
    eventually(lambda: refused(Stream(second, "github")) == {"wrongSignature": 50})
    first.stop()
    assert scraped(second, "stowq_stream_refused_total") == {("wrong_signature", "github"): 50}
    others = scraped(second, "stowq_server_refused_total")
    assert others == {("unknown_stream",): 50, ("wrong_key",): 50}
    log = first.child.stderr
    for line in [
        r"stream github: refused a request from 127.0.0.1 \(wrong_signature\): X-Hub-Signature-256",
        r"\(unknown_stream\).*'\\x1b\[2J\\n\d+'",
        r"\(wrong_key\).*'/admin/\d+'",
    ]:
        assert 1 <= len(re.findall(line, log)) <= most_lines, log
    assert not re.search("hush|\x1b", log)


@pytest.mark.parametrize("scheme", ["stripe", "standard"])
def test_a_time_in_another_unit_is_called_stale(server, stream, scheme):
    headers = SENDERS[scheme](BODY, -int(time.time()) * 99)
    assert "in seconds" in refusal(server.stranger.post(stream.ingest, headers=headers), 401)


@pytest.mark.parametrize(
    ("route", "headers", "status"),
    [
        ("/streams/s/ingest", SENDERS["hex"](b"another body", 0), 401),
        ("/streams/s/ingest/batch", {"X-API-Key": KEY}, 400),
        ("/streams/disabled/ingest", {"X-API-Key": KEY}, 400),
    ],
)
def test_a_refused_request_is_freed_without_the_garbage_collector(tmp_path, route, headers, status):
    app, requests = stowq.streams.create_app(tmp_path, api_key=KEY), weakref.WeakSet()

    async def watched(scope, receive, send):
        async def receive_watched():
            return await receive()

        requests.add(receive_watched)
        await app(scope, receive_watched, send)

    async def main():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(watched), base_url="http://test")
        async with app.running(), client:
            for name in ("s", "disabled"):
                fields = {"streamId": name, "hmac": {"secret": SECRET}, "enabled": name == "s"}
                made = await client.post("/admin/streams", json=fields, headers={"X-API-Key": KEY})
                answer(made, 201)
            requests.clear()
            refusal(await client.post(route, content=b"not JSON", headers=headers), status)
            assert not requests

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()
