"""`tls://` to a server that offers no TLS. It shows whether the installed nats-py is new enough."""

import json
import socket
import threading

import pytest

import stowq
from rig.waiting import DEADLINE


def test_nothing_is_sent_in_clear_to_a_server_that_offers_no_tls():
    heard = []
    greeting = {"server_id": "x", "version": "2.12.0", "max_payload": 1024, "auth_required": True}

    def serve(listener):
        connection, _ = listener.accept()
        listener.close()
        with connection:
            connection.sendall(f"INFO {json.dumps(greeting)}\r\n".encode())
            if data := connection.recv(65536):
                heard.append(data)
                connection.sendall(b"-ERR 'Authorization Violation'\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"tls://app:s3cret@127.0.0.1:{listener.getsockname()[1]}/jobs"
        server = threading.Thread(target=serve, args=[listener], daemon=True)
        server.start()
        with pytest.raises(stowq.nats.Refused) as refusal:
            stowq.nats.Queue(url)
        server.join(DEADLINE)
    assert heard == []
    assert "TLS" in str(refusal.value)
