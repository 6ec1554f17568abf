"""What goes out to an endpoint or a collector. Every address here is on loopback."""

import hmac
import time
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

from rig.processes import Children
from rig.waiting import eventually
from streams.servers import Server, answer
from streams.test_telemetry import Collector, tags

AS_GIVEN = [
    "/run?sp=%2Ftriggers%2Fmanual&sig=a%2Bb%3D",
    "/o/a%26b%40c%3Ad.jpg?who=svc%40example%2F1%3A1",
    "/a%2fb/%7Euser/%41?q=a%20b+c&list[]=%FF",
    "/a/../b/./c//d;v=1?",
]
ESCAPED = {
    "/caf\u00e9?q=\u00e9|100%#part": "/caf%C3%A9?q=%C3%A9%7C100%25",
    "?a=%2F": "/?a=%2F",
    "": "/",
}


def test_a_path_and_query_go_out_as_given(stream, receiver):
    targets = dict(zip(AS_GIVEN, AS_GIVEN, strict=True)) | ESCAPED
    for target in targets:
        stream.relay(receiver, endpointUrl=f"http://127.0.0.1:{receiver.port}{target}")
    stream.send(b"1")
    assert sorted(d.path for d in receiver.wait_for(len(targets))) == sorted(targets.values())


def test_a_login_is_decoded_once_and_hiding_it_changes_nothing_else(stream, receiver):
    rest = f"127.0.0.1:{receiver.port}/a%40b?to=c@d&e=%2F"
    stream.relay(receiver, endpointUrl=f"http://me%40home:p%2541%FF@{rest}")
    shown = stream.get("/relays/1")["endpointUrl"]
    assert shown == f"http://***@{rest}"
    answer(stream.call("PATCH", "/relays/1", json={"endpointUrl": shown}))
    stream.send(b"1")
    [delivery] = receiver.wait_for(1)
    assert b64decode(delivery.headers["authorization"].split()[1]) == b"me@home:p%41\xff"
    assert delivery.headers["host"] == f"127.0.0.1:{receiver.port}"


def signature(key, message_id, timestamp, body):
    signed = f"{message_id}.{timestamp}.".encode() + body
    return "v1," + b64encode(hmac.digest(key, signed, "sha256")).decode()


@pytest.mark.parametrize("length", [31, 32])
def test_a_secret_without_its_padding_verifies_and_signs(length, server, new_stream, receiver):
    key = bytes(range(length))
    secret = "whsec_" + b64encode(key).decode().rstrip("=")
    stream = new_stream(hmac={"scheme": "standard", "secret": secret})
    stream.relay(receiver, signingSecret=secret)
    now = str(int(time.time()))
    headers = {"webhook-id": "m", "webhook-timestamp": now}
    headers["webhook-signature"] = signature(key, "m", now, b"1")
    answer(server.stranger.post(stream.ingest, content=b"1", headers=headers), 202)
    sent = receiver.wait_for(1)[0].headers
    expected = signature(key, sent["webhook-id"], sent["webhook-timestamp"], b"1")
    assert sent["webhook-signature"] == expected


# `stowq`, with loopback addresses in the place of the refused ones, and with a resolver that knows
# only the addresses in a file.
GUARDED = """
import ipaddress, pathlib, socket, sys
from stowq.cli import main
from stowq.streams import _addresses, _spans

def resolve(host, port, *args, real=socket.getaddrinfo, **options):
    known = pathlib.Path({answers!r}).read_text().split() if host == "localhost" else [host]
    options["flags"] = socket.AI_NUMERICHOST
    return [found for address in known for found in real(address, port, *args, **options)]

socket.getaddrinfo = resolve
_addresses._REFUSED[ipaddress.ip_network("127.0.0.1/32")] = "a stand-in"
_spans._EXPORT_EVERY_MS, _spans._EXPORT_TIMEOUT = 20, 600
main()
"""


class Guarded(Children):
    def __init__(self, answers):
        super().__init__()
        self._code = GUARDED.format(answers=str(answers))

    def stowq(self, *args, env):
        return self.python(self._code, *args, env=env | {"GRPC_DNS_RESOLVER": "native"})


@pytest.fixture
def listen():
    """Starts a collector at an address, and returns it with its port."""
    with ExitStack() as stack:

        def start(address, credentials=None):
            collector, listener = (
                Collector(),
                grpc.server(stack.enter_context(ThreadPoolExecutor(2))),
            )
            trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
            if credentials:
                port = listener.add_secure_port(address, credentials)
            else:
                port = listener.add_insecure_port(address)
            listener.start()
            stack.callback(lambda: listener.stop(0).wait())
            return collector, port

        yield start


def test_a_collectors_name_is_judged_each_time_that_it_is_resolved(listen, tmp_path):
    refused, port = listen("127.0.0.1:0")
    allowed, _ = listen(f"127.0.0.2:{port}")
    answers = tmp_path / "answers"
    answers.write_text("127.0.0.1")
    with Guarded(answers) as children:
        server = Server(children, tmp_path / "data")
        stream = server.create("s", otelEndpoint=f"http://localhost:{port}")
        stream.send(b"1")
        eventually(lambda: refused.spans or "127.0.0.1 is a stand-in" in server.child.stderr)
        assert not refused.spans
        answers.write_text("127.0.0.1 127.0.0.2")
        stream.send(b"2")
        eventually(lambda: allowed.spans)
    assert (len(refused.spans), len(allowed.spans)) == (0, 1)


@pytest.mark.parametrize("certificate", ["DNS:localhost"], indirect=True)
def test_a_collectors_certificate_is_checked_against_its_name(listen, certificate, tmp_path):
    cert, key = certificate
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
    collector, port = listen("127.0.0.2:0", credentials)
    answers = tmp_path / "answers"
    answers.write_text("127.0.0.2")
    with Guarded(answers) as children:
        trust = {"OTEL_EXPORTER_OTLP_CERTIFICATE": str(cert)}
        server = Server(children, tmp_path / "data", env=trust)
        server.create("unnamed", otelEndpoint=f"https://127.0.0.2:{port}").send(b"1")
        eventually(lambda: "UNAVAILABLE" in server.child.stderr)
        server.create("named", otelEndpoint=f"https://localhost:{port}").send(b"1")
        eventually(lambda: collector.spans)
    assert [tags(span)["stream.id"] for span in collector.spans] == ["named"]
