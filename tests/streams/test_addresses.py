"""The guard on addresses is a pure function. Nothing here opens a socket."""

import aiohttp
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from stowq.streams._addresses import checked_url, why_blocked
from stowq.streams._admin.requests import NewRelay, RelayChange, StreamChange
from stowq.streams._admin.responses import without_login
from stowq.streams._relay.endpoint import Endpoint, guarded_socket
from stowq.streams._settings import RelaySettings
from stowq.streams._signatures import new_secret

REFUSED = [
    *("169.254.169.254", "169.254.0.0", "169.254.255.255", "fe80::1", "fe80::1%eth0", "febf::1"),
    *("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254", "fd20:ce::254"),
    *("::ffff:169.254.169.254", "::ffff:a9fe:a9fe", "::169.254.169.254", "::ffff:100.100.100.200"),
    *("64:ff9b::a9fe:a9fe", "2002:a9fe:a9fe::1"),
]
ALLOWED = ["127.0.0.1", "::1", "10.0.0.1", "169.253.255.255", "169.255.0.0", "2001:db8::a9fe:a9fe"]


def settings_for(url, **fields):
    form = NewRelay.model_validate({"endpointUrl": url, **fields})
    chosen = {"configId": 1, "start": "latest", "signingSecret": new_secret()}
    return msgspec.convert(form.model_dump(by_alias=True) | chosen, RelaySettings)


@pytest.mark.parametrize("address", REFUSED)
def test_link_local_and_metadata_addresses_are_refused(address):
    assert address in why_blocked(address)


@pytest.mark.parametrize("address", ALLOWED)
def test_loopback_private_and_public_addresses_are_allowed(address):
    assert why_blocked(address) is None


@pytest.mark.parametrize(
    ("form", "field"),
    [(NewRelay, "endpointUrl"), (RelayChange, "endpointUrl"), (StreamChange, "otelEndpoint")],
)
@pytest.mark.parametrize("host", ["169.254.169.254", "me@[::ffff:a9fe:a9fe]:80", "[fd00:ec2::254]"])
def test_a_form_refuses_such_an_address_when_it_is_written_out(form, field, host):
    with pytest.raises(ValidationError, match="never connected to"):
        form.model_validate({field: f"http://{host}/"})


def test_a_collectors_url_takes_no_login():
    with pytest.raises(ValidationError, match="no login"):
        StreamChange.model_validate({"otelEndpoint": "http://me:secret@127.0.0.1:4317"})


@pytest.mark.parametrize(
    "url",
    ["", "host/a", "ftp://h/", "file:///a", "http://", "http://h:99999", "http://h:0", "http://[x"],
)
def test_only_http_urls_with_a_host_pass(url):
    with pytest.raises(ValueError, match="host"):
        checked_url(url)


@given(st.text() | st.text(":/@[]%?#.-a1\\\u00e9\u2100\n").map("http://".__add__))
def test_any_text_is_a_url_that_can_be_shown_or_a_value_error(text):
    try:
        url = checked_url(text)
    except ValueError:
        return
    assert without_login(url).lower().startswith("http")


@pytest.mark.parametrize("address", REFUSED)
def test_a_relay_is_given_no_socket_for_such_a_resolved_address(address, monkeypatch):
    monkeypatch.setattr("stowq.streams._relay.endpoint.socket", None)
    with pytest.raises(OSError, match="never connected to"):
        guarded_socket((0, 0, 0, "", (address, 80)))


def test_a_relay_gets_its_sockets_nowhere_else(monkeypatch):
    for name in ("ClientSession", "TCPConnector", "DummyCookieJar"):
        monkeypatch.setattr(aiohttp, name, dict)
    endpoint = Endpoint(settings_for("http://127.0.0.1/"))
    assert endpoint._session["connector"]["socket_factory"] is guarded_socket


@pytest.mark.parametrize(
    ("fields", "waits"),
    [
        ({"retryAttempts": 1}, []),
        ({"retryAttempts": 4}, [1, 2, 3]),
        ({"retryBackoffMs": 250}, [0.25, 0.5]),
        ({"retryAttempts": 5, "retryBackoffMs": 2000, "backoff": "exponential"}, [2, 4, 8, 16]),
        ({}, pytest.approx([2**n for n in range(11)], rel=0.11)),
    ],
)
def test_the_retry_fields_make_the_schedule(fields, waits):
    retry = settings_for("http://127.0.0.1/", **fields).retry
    assert [wait for n in range(1, 20) if (wait := retry.wait_after(n)) is not None] == waits
