import json
from contextlib import ExitStack

import pytest

import stowq
from rig import jetstream, kafka_mock, needs


@pytest.fixture(autouse=True)
def no_credentials_from_outside(monkeypatch):
    for name in ("USER", "PASSWORD", "TOKEN", "CREDS", "NKEY", "CA", "CERT", "KEY"):
        monkeypatch.delenv(f"NATS_{name}", raising=False)


@pytest.fixture
def server(request):
    """The server that tests share, and so must leave running."""
    return jetstream.shared(request.config, jetstream.Server)


@pytest.fixture
def url(request):
    with jetstream.fresh_url(request) as url:
        yield url


@pytest.fixture
def stream(url):
    """The name of the stream that holds the messages of the queue at `url`."""
    return f"stowq_{url.rpartition('/')[2]}"


@pytest.fixture
def own_server(children, tmp_path):
    """Starts a server for this test alone."""
    return lambda *args, **options: jetstream.Server(children, tmp_path, *args, **options).start()


@pytest.fixture
def opened(children):
    """Opens a queue that is closed when the test ends, before its server is."""
    with ExitStack() as handles:
        yield lambda url, **options: handles.enter_context(stowq.nats.Queue(url, **options))


@pytest.fixture
def queue(url, opened):
    return opened(url)


@pytest.fixture
def local(tmp_path):
    with stowq.Queue(tmp_path / "outbox", codec="json") as queue:
        yield queue


@pytest.fixture
def burst(children):
    """Runs `forward --burst`, and returns its exit status and what it said."""

    def run(*args):
        child = children.stowq("forward", *args, "--burst", "--json")
        return child.wait(), json.loads("".join(child.rest()) or "null"), child.stderr

    return run


@pytest.fixture
def kafka(children):
    needs.module("confluent_kafka")
    cluster = children.python(kafka_mock.serve)
    cluster.hosts = cluster.line()
    return cluster
