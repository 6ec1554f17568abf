import hmac
import re
import stat
from base64 import b64encode
from datetime import UTC, datetime

import pytest

from rig.waiting import eventually
from streams.senders import BODY, SECRET, SENDERS, digest
from streams.servers import KEY, answer, refusal


@pytest.mark.parametrize("key", [None, "wrong", KEY[:-1], KEY + "x", "for-ingest"])
def test_every_route_but_health_needs_the_key(server, new_stream, key):
    stream = new_stream(ingestKey="for-ingest")
    paths = answer(server.admin.get("/openapi.json"))["paths"] | {
        "/openapi.json": ["get"],
        "/no/such/route": ["get"],
    }
    with server.client(key) as client:
        admitted = {
            path
            for path, methods in paths.items()
            for method in methods
            if client.request(
                method, re.sub(r"{\w+}", "1", path.replace("{streamId}", stream.id)), content=b"1"
            ).status_code
            != 401
        }
    ingest = {"/streams/{streamId}/ingest", "/streams/{streamId}/ingest/batch"}
    assert admitted == {"/health", "/health/ready"} | (ingest if key == "for-ingest" else set())


def test_an_ingest_key_is_good_for_its_own_stream_until_it_is_changed(server, new_stream):
    own, other = new_stream(ingestKey="one"), new_stream(ingestKey="two")
    with server.client("one") as sender:
        answer(sender.post(own.ingest), 202)
        answer(sender.post(f"/ingest?stream={own.id}"), 202)
        assert refusal(sender.post(other.ingest), 401) == refusal(
            sender.post("/streams/missing/ingest"), 401
        )
        own.change(ingestKey=None)
        refusal(sender.post(own.ingest), 401)
    refusal(server.stranger.post(own.ingest), 401)
    assert (own.received, other.received) == (2, 0)


def basic(login):
    return {"Authorization": "Basic " + b64encode(login.encode()).decode()}


FORMS = {
    "bearer": lambda key: {"Authorization": f"Bearer {key}"},
    "bearer in lower case": lambda key: {"Authorization": f"bearer  {key}"},
    "password": lambda key: basic(f"anyone:{key}"),
    "user": lambda key: basic(f"{key}:"),
    "beside a proxy's login": lambda key: basic("proxy:login") | {"X-API-Key": key},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_key_may_come_as_bearer_or_basic(server, new_stream, form):
    stream, client = new_stream(ingestKey="for-ingest"), server.stranger
    answer(client.get("/admin/streams", headers=form(KEY)))
    answer(client.post(stream.ingest, headers=form(KEY)), 202)
    answer(client.post(stream.ingest, headers=form("for-ingest")), 202)
    refusal(client.get("/admin/streams", headers=form("for-ingest")), 401)
    refusal(client.post(stream.ingest, headers=form("for-ingest-")), 401)


def test_an_ingest_key_may_be_a_whole_login(server, new_stream):
    stream = new_stream(ingestKey="shop:secret")
    answer(server.stranger.post(stream.ingest, auth=("shop", "secret")), 202)
    refusal(server.stranger.post(stream.ingest, auth=("other", "secret")), 401)


@pytest.mark.parametrize("value", [b"Basic", b"Basic \xff", b"Basic a", b"Basic Og==", b"Bearer"])
def test_a_malformed_authorization_is_a_401(server, value):
    refusal(server.stranger.get("/admin/streams", headers={"Authorization": value}), 401)


@pytest.mark.parametrize(
    "browser",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Referer": "http://other.example/page"},
    ],
    ids=str,
)
def test_a_login_that_a_browser_remembers_is_no_use_to_another_site(server, stream, browser):
    def clean_up(headers):
        return server.stranger.post(f"/admin/streams/{stream.id}/cleanup", headers=headers)

    login = basic(f"admin:{KEY}")
    assert "another site" in refusal(refused := clean_up(login | browser), 401)
    assert "Basic" not in refused.headers["www-authenticate"]
    refusal(server.stranger.post(stream.ingest, headers=login | browser), 401)
    answer(clean_up(login | {"Origin": server.url}))
    answer(clean_up(login | {"Sec-Fetch-Site": "none"}))
    answer(clean_up(FORMS["bearer"](KEY) | browser))


@pytest.mark.parametrize("scheme", SENDERS)
def test_a_senders_signature_admits_that_body_alone(server, new_stream, scheme):
    stream = new_stream(hmac={"secret": SECRET, "scheme": scheme})
    signed = SENDERS[scheme](BODY, 0)
    for body, headers in [(BODY + b" ", signed), (BODY, {}), (BODY, dict.fromkeys(signed, ""))]:
        refusal(server.stranger.post(stream.ingest, content=body, headers=headers), 401)
    refusal(server.stranger.post(new_stream().ingest, content=BODY, headers=signed), 401)
    answer(server.stranger.post(stream.ingest, content=BODY, headers=signed), 202)
    assert stream.received == 1


@pytest.mark.parametrize("scheme", ["stripe", "standard"])
@pytest.mark.parametrize("age", [400, -400])
def test_a_signed_time_must_be_near_ours(server, new_stream, scheme, age):
    stream = new_stream(hmac={"secret": SECRET, "scheme": scheme})
    headers = SENDERS[scheme](BODY, age)
    refusal(server.stranger.post(stream.ingest, content=BODY, headers=headers), 401)


def test_a_signature_may_travel_in_any_header(server, new_stream):
    stream = new_stream(hmac={"secret": SECRET, "header": "X-Mine"})
    headers = {"x-mine": digest(BODY).hex().upper()}
    answer(server.stranger.post(stream.ingest, content=BODY, headers=headers), 202)


def admitted_keys(stream):
    return [
        key
        for key in ("one", "two", "three")
        if stream.server.stranger.post(stream.ingest, headers={"X-API-Key": key}).is_success
    ]


def test_a_replaced_ingest_key_is_good_until_its_overlap_ends(new_stream):
    stream = new_stream(ingestKey="one")
    for _ in range(2):  # As after a lost answer.
        shown = stream.change(ingestKey="two", overlapSeconds=3600)
        assert admitted_keys(stream) == ["one", "two"]
    left = datetime.fromisoformat(shown["oldIngestKeyUntil"]) - datetime.now(UTC)
    assert 3000 < left.total_seconds() <= 3600
    stream.change(displayName="other fields leave it alone")
    stream.change(hmac={"secret": SECRET}, overlapSeconds=0)
    assert admitted_keys(stream) == ["one", "two"]
    stream.change(ingestKey="three", overlapSeconds=3600)
    assert admitted_keys(stream) == ["two", "three"]
    stream.change(overlapSeconds=1)
    eventually(lambda: admitted_keys(stream) == ["three"])
    assert stream.change(overlapSeconds=3600)["oldIngestKeyUntil"] is None
    assert admitted_keys(stream) == ["three"]


@pytest.mark.parametrize("end", [{"overlapSeconds": 0}, {"ingestKey": "two"}], ids=str)
def test_an_overlap_can_be_ended_at_once(new_stream, end):
    stream = new_stream(ingestKey="one")
    stream.change(ingestKey="two", overlapSeconds=3600)
    stream.change(**end)
    assert admitted_keys(stream) == ["two"]


def test_a_replaced_secret_is_good_in_its_own_scheme_on_every_server(serve):
    stream = serve().create("rotated", hmac={"secret": SECRET, "scheme": "stripe"})
    shown = stream.change(hmac={"secret": "the new one", "scheme": "hex"}, overlapSeconds=3600)
    assert shown["oldHmacUntil"]
    assert SECRET not in str(shown)
    old = SENDERS["stripe"](BODY, 0)
    new = {"X-Hub-Signature-256": hmac.digest(b"the new one", BODY, "sha256").hex()}
    other = serve().stranger

    def statuses():
        return [other.post(stream.ingest, content=BODY, headers=h).status_code for h in (old, new)]

    assert statuses() == [202, 202]
    stream.change(overlapSeconds=1)
    eventually(lambda: statuses() == [401, 202])


def test_only_the_headers_that_a_stream_keeps_are_relayed(new_stream, receiver):
    stream = new_stream(keepHeaders=["X-GitHub-Event"])
    stream.relay(receiver)
    sent = {"Authorization": "a", "Cookie": "b=c", "X-Hub-Signature-256": "d", "X-Other": "e"}
    stream.send(b"1", {**sent, "X-GitHub-Event": "push"})
    [delivery] = receiver.wait_for(1)
    assert delivery.headers["x-github-event"] == "push"
    assert set(delivery.headers) == {
        *("host", "user-agent", "content-length", "x-github-event"),
        *("webhook-id", "webhook-timestamp", "webhook-signature"),
    }


def test_no_secret_comes_back_from_the_api_or_reaches_the_log(server, new_stream, new_receiver):
    def echo(delivery):
        delivery.output.write(f"{delivery.path} {delivery.headers}\r\n\r\n".encode())

    receiver = new_receiver(echo)
    stream = new_stream(ingestKey="hush-1", hmac={"secret": "hush-2"})
    url = receiver.url.replace("//", "//me:hush-3@")
    fields = {"endpointUrl": url, "headers": {"X-Token": "hush-4"}, "signingSecret": SECRET}
    stream.relay(receiver, retryAttempts=1, **fields)
    position = stream.send(b"1")
    assert stream.failures() == ["the endpoint's answer is not valid HTTP"]
    routes = ["", "/relays", "/relays/1", "/relays/1/dead", f"/relays/1/dead/{position}"]
    seen = [stream.call("GET", route).text for route in [*routes, "/messages", "/stats"]]
    seen += [server.admin.get(route).text for route in ("/admin/streams", "/metrics")]
    seen += [
        refusal(stream.call("POST", "/relays", json=fields | wrong), 400)
        for wrong in ({"headers": {"X-Token": "hush-4\n"}}, {"endpointUrl": f"x{url}"})
    ]
    everything = "".join(seen) + server.child.stderr
    assert "X-Token" in everything
    assert not re.findall(f"hush-|{KEY}|{re.escape(SECRET)}", everything)
    sent = receiver.deliveries[0].headers
    assert sent["x-token"] == "hush-4"
    assert sent["authorization"] == "Basic " + b64encode(b"me:hush-3").decode()


def test_the_first_start_makes_a_private_key_that_lasts_and_is_never_printed(serve):
    first = serve(env={"STOWQ_API_KEY": ""})
    file = first.path / "api-key"
    key = file.read_text().strip()
    assert len(key) >= 43
    for private in (file, first.path / "streams.json"):
        assert stat.S_IMODE(private.stat().st_mode) == 0o600
    refusal(first.stranger.get("/admin/streams"), 401)
    first.stop()
    assert key not in "".join([*first.greeting, *first.child.rest(), first.child.stderr])
    file.write_bytes(b"\xef\xbb\xbf" + key.encode() + b"\r\n")
    with serve(env={"STOWQ_API_KEY": ""}).client(key) as client:
        assert answer(client.get("/admin/streams")) == []


def test_a_change_of_hmac_keeps_what_it_leaves_out(new_stream):
    stream = new_stream(hmac={"scheme": "stripe", "header": "X-Own", "secret": "old"})
    assert stream.change(hmac={"secret": "new"})["hmac"] == {"scheme": "stripe", "header": "X-Own"}
    assert stream.change(hmac={"header": None})["hmac"]["header"] == "Stripe-Signature"
    assert "whsec_" in refusal(stream.call("PATCH", json={"hmac": {"scheme": "standard"}}), 400)
    assert stream.change(hmac={"scheme": "hex"})["hmac"]["header"] == "X-Hub-Signature-256"
    signed = {"X-Hub-Signature-256": hmac.new(b"new", b"1", "sha256").hexdigest()}
    answer(stream.server.stranger.post(stream.ingest, content=b"1", headers=signed), 202)
    assert stream.change(hmac=None)["hmac"] is None
    assert "hmac.secret" in refusal(stream.call("PATCH", json={"hmac": {"scheme": "hex"}}), 400)


def test_a_key_with_a_line_break_is_refused_in_words(stream):
    assert "line break" in refusal(stream.call("PATCH", json={"ingestKey": "abc\n"}), 400)
