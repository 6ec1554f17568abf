"""Most tests share one server, each with streams of its own. All traffic stays on loopback."""

import itertools
import subprocess
from contextlib import ExitStack

import pytest

from rig import needs
from rig.processes import Children
from streams.receivers import Receiver
from streams.servers import Server

_numbers = itertools.count()


@pytest.fixture
def new_receiver():
    """Starts receivers. They outlive the relays that send to them."""
    with ExitStack() as stack:

        def start(*args, **options):
            receiver = Receiver(*args, **options)
            stack.callback(receiver.close)
            return receiver

        yield start


@pytest.fixture
def receiver(new_receiver):
    return new_receiver()


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    with Children() as children:
        yield Server(children, tmp_path_factory.mktemp("shared") / "streams", patient=True)


@pytest.fixture
def server(shared_server, new_receiver):
    logged = len(shared_server.child.stderr)
    yield shared_server
    for stream in shared_server.admin.get("/admin/streams").json():
        shared_server.admin.delete(f"/admin/streams/{stream['streamId']}").raise_for_status()
    assert "Traceback" not in shared_server.child.stderr[logged:]


@pytest.fixture
def new_stream(server):
    return lambda **fields: server.create(f"stream-{next(_numbers)}", **fields)


@pytest.fixture
def stream(new_stream):
    return new_stream()


@pytest.fixture
def serve(tmp_path, new_receiver):
    """Starts a server of the test's own, by default on the same directory each time."""
    with Children() as children:
        yield lambda *options, path=tmp_path / "data", **more: Server(
            children, path, *options, **more
        )


@pytest.fixture
def certificate(tmp_path, request):
    """The paths of a self-signed certificate, by default for 127.0.0.1, and of its key."""
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subjects = getattr(request, "param", "IP:127.0.0.1")
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", f"subjectAltName={subjects}", "-out", cert, "-keyout", key]
    subprocess.run([needs.program("openssl"), *command.split(), *names], check=True)
    return cert, key
