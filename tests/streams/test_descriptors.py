"""A server that may open few files."""

import resource

import pytest

from rig.processes import Children
from rig.waiting import eventually
from streams.servers import Server, Stream, answer, refusal


class Limited(Children):
    def start(self, *command, **options):
        return super().start("sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *command, **options)


def test_it_serves_the_streams_that_fit_and_says_why_not_the_others(serve, receiver):
    first, names = serve(), [f"s{n:02}" for n in range(45)]
    for name in names:
        first.create(name)
    Stream(first, names[0]).relay(receiver)
    first.stop()
    with Limited() as children:
        server = Server(children, first.path)
        assert "ulimit -n" in server.child.stderr
        Stream(server, names[0]).send(b"1")
        receiver.wait_for(1)
        refused = [name for name in names if Stream(server, name).post(b"2").status_code != 202]
        assert "ulimit -n" in refusal(Stream(server, refused[0]).post(b"3"), 503)
        assert "ulimit -n" in refusal(
            server.admin.post("/admin/streams", json={"streamId": "x"}), 503
        )
        answer(Stream(server, names[1]).call("DELETE"))
        eventually(lambda: Stream(server, refused[0]).post(b"4").status_code == 202)
        assert "Traceback" not in server.child.stderr


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_delivery_that_has_no_descriptor_spends_no_attempt(serve, new_receiver):
    # Each delivery needs a new connection.
    server, receiver = serve(), new_receiver(lambda delivery: (200, {"Connection": "close"}))
    stream = server.create("s")
    stream.relay(receiver, retryAttempts=1)
    stream.send(b"before")
    stream.wait_for(relayed=1)
    limits = resource.prlimit(server.child.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.child.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    stream.send(b"meanwhile")
    eventually(lambda: "relay 1" in server.child.stderr)
    resource.prlimit(server.child.pid, resource.RLIMIT_NOFILE, limits)
    assert "dead letter" not in server.child.stderr
    stream.wait_for(relayed=2, dead=0)
