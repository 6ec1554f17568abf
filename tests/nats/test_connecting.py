"""URLs, credentials, TLS, and what is said when a server cannot be used."""

import logging
import pickle
import socket
import ssl
import subprocess
import traceback

import pytest

import stowq
from rig import needs
from rig.processes import free_port
from rig.queues import drain, take

PASSWORD = "s3cr/et@?#"
QUOTED = "s3cr%2Fet%40%3F%23"
USERS = f'authorization {{ user: app, password: "{PASSWORD}" }}'


def signed(server, credentials, rest="/jobs"):
    return server.url.replace("//", f"//{credentials}@") + rest


def refusal(kind, open, *args, **options):
    """All that Python would print of the error, but for lines of source."""
    with pytest.raises(kind) as caught:
        open(*args, **options)
    error, texts = caught.value, []
    while error is not None:
        texts += traceback.format_exception_only(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "".join(texts)


@pytest.mark.parametrize(
    "open", [lambda url: stowq.nats.Queue(url), stowq.Bus, lambda url: stowq.Tasks(url).job("x")]
)
def test_a_server_that_is_not_there_is_named(open):
    port = free_port()
    text = refusal(stowq.nats.Unreachable, open, f"nats://app:{QUOTED}@127.0.0.1:{port}/jobs")
    assert f"no NATS server answers at nats://127.0.0.1:{port}" in text
    assert "s3cr" not in text


def test_a_port_that_never_greets_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"nats://127.0.0.1:{silent.getsockname()[1]}/jobs"
        assert "greeting" in refusal(stowq.nats.Unreachable, stowq.nats.Queue, url)


def test_one_live_server_among_several_is_enough(server, url, opened):
    queue = opened(url.replace("//", f"//127.0.0.1:{free_port()},"))
    queue.enqueue(1)
    assert drain(opened(url).reader()) == [1]


def test_jetstream_switched_off_says_how_to_switch_it_on(own_server):
    url = f"{own_server(jetstream=False).url}/jobs"
    assert "--jetstream" in refusal(stowq.Unsupported, stowq.nats.Queue, url)


def test_a_password_is_taken_from_the_url_an_argument_or_the_environment(
    own_server, opened, monkeypatch
):
    server = own_server(USERS)
    opened(signed(server, f"app:{QUOTED}")).enqueue(1)
    opened(f"{server.url}/jobs", user="app", password=PASSWORD).enqueue(2)
    monkeypatch.setenv("NATS_USER", "app")
    monkeypatch.setenv("NATS_PASSWORD", PASSWORD)
    assert drain(opened(f"{server.url}/jobs").reader()) == [1, 2]


def test_a_token_signs_in(own_server, opened):
    server = own_server('authorization { token: "t0ken" }')
    assert opened(signed(server, "t0ken")).enqueue(1) == 1
    assert "credentials" in refusal(stowq.nats.Refused, stowq.nats.Queue, signed(server, "other"))


def test_an_nkey_signs_in(own_server, opened, tmp_path):
    nkeys = needs.module("nkeys")
    seed = nkeys.encode_seed(bytes(range(32)), nkeys.PREFIX_BYTE_USER)
    (tmp_path / "user.nk").write_bytes(seed + b"\n")
    public = nkeys.from_seed(seed).public_key.decode()
    server = own_server(f"authorization {{ users: [{{ nkey: {public} }}] }}")
    assert opened(f"{server.url}/jobs?nkey={tmp_path}/user.nk").enqueue(1) == 1
    assert "nkey" in refusal(FileNotFoundError, stowq.nats.Queue, f"{server.url}/jobs?nkey=typo")


def test_no_password_shows_anywhere(own_server, opened, children, caplog):
    caplog.set_level(logging.DEBUG)
    server = own_server(USERS)
    url = signed(server, f"app:{QUOTED}")
    queue = opened(url)
    queue.enqueue(1)
    take(reader := queue.reader()).reject()
    wrong = signed(server, "app:s3cr-wrong")
    shown = [repr(queue), queue.path, repr(reader), next(queue.dead_letters()).queue]
    shown += [repr(queue._arguments), refusal(stowq.NotFound, queue.stats, "typo")]
    shown.append(refusal(stowq.nats.Refused, stowq.nats.Queue, wrong))
    shown.append(refusal(stowq.nats.Refused, stowq.nats.Queue, f"{server.url}/jobs"))
    for mistyped in (f"app:{PASSWORD}", "app:s3cr/et", "app:s3cr?et", "app:12/s3cr?s3cr"):
        shown.append(refusal(ValueError, stowq.nats.Queue, signed(server, mistyped)))
    with stowq.Bus(signed(server, f"app:{QUOTED}", "/bus")) as bus:
        shown += [repr(bus), bus.path, repr(bus.topic("orders"))]
    for location, status in [(url, 0), (wrong, 1)]:
        command = children.stowq("stats", location)
        assert command.wait() == status
        shown += [*command.rest(), command.stderr]
    assert "s3cr" not in "\n".join([*shown, caplog.text])


def test_a_user_who_may_not_publish_is_told_so(own_server, opened):
    server = own_server(
        "authorization { users: [{ user: a, password: p, permissions: "
        '{ publish: { deny: ["stowq.>"] } } }] }'
    )
    queue = opened(signed(server, "a:p"))
    assert "stowq.jobs.now" in refusal(stowq.nats.Refused, queue.enqueue, 1)


@pytest.fixture
def certificate(tmp_path):
    """Signed by itself, so that it is the authority, the server's and the client's at once."""
    files = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]]
    subprocess.run([needs.program("openssl"), *request.split(), *names], check=True)
    return files


def test_tls_checks_both_sides(own_server, opened, certificate):
    cert, key = certificate
    server = own_server(
        f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true }}'
    )
    url = f"{server.url.replace('nats:', 'tls:')}/jobs"
    opened(f"{url}?tlsca={cert}&tlscert={cert}&tlskey={key}").enqueue(1)
    context = ssl.create_default_context(cafile=cert)
    context.load_cert_chain(cert, key)
    assert drain(opened(url, tls=context).reader()) == [1]
    assert "tlsca" in refusal(stowq.nats.Refused, stowq.nats.Queue, url)
    assert "tlscert" in refusal(stowq.Error, stowq.nats.Queue, f"{url}?tlsca={cert}")


@pytest.mark.parametrize("secret", ["password", "token"])
def test_a_secret_signs_in_over_tls_too(own_server, opened, certificate, secret):
    cert, key = certificate
    who, credentials = {
        "password": (USERS, f"app:{QUOTED}"),
        "token": ("authorization { token: t }", "t"),
    }[secret]
    server = own_server(f'{who}\ntls {{ cert_file: "{cert}", key_file: "{key}" }}')
    queue = opened(signed(server, credentials, f"/jobs?tlsca={cert}"))
    positions = [queue.enqueue(n) for n in range(100)]
    assert [n + 1 for n in drain(queue.reader())] == positions


def test_a_tls_url_never_falls_back_to_plain_text(url):
    assert "TLS" in refusal(stowq.nats.Refused, stowq.nats.Queue, url.replace("nats:", "tls:"))


@pytest.mark.parametrize(
    ("rest", "said"),
    [
        ("", "names no queue"),
        ("/a b", "a name on NATS"),
        ("/a.*", "a name on NATS"),
        ("/../x", "a name on NATS"),
        ("/" + "x" * 201, "a name on NATS"),
        ("/jobs?replica=3", "unknown option"),
        ("/jobs?replicas=many", "number"),
        ("/jobs?replicas=9", "replicas"),
        ("/jobs?ack_wait=0.1", "ack_wait"),
        ("99999/jobs", "HOST:PORT"),
    ],
)
def test_a_wrong_url_is_explained(server, rest, said):
    assert said in refusal(ValueError, stowq.nats.Queue, server.url + rest)


def test_more_replicas_than_servers_is_unsupported(url, opened):
    assert "3 replicas" in refusal(stowq.Unsupported, stowq.nats.Queue, url, replicas=3)
    assert opened(url).replicas == 1


def test_what_was_fixed_at_the_start_cannot_be_given_otherwise(url, opened):
    opened(url, ack_wait=5)
    assert "ack_wait=5" in refusal(ValueError, stowq.nats.Queue, url, ack_wait=6)
    assert "holds a queue" in refusal(ValueError, stowq.Bus, url)


def test_a_pickled_queue_connects_again(queue):
    with pickle.loads(pickle.dumps(queue)) as copy:
        copy.enqueue(1)
    assert drain(queue.reader()) == [1]


def test_without_the_extra_the_error_names_it(url, children):
    child = children.python(
        "import sys, stowq; sys.modules['nats'] = None; stowq.Bus(sys.argv[1])", url
    )
    assert child.wait() == 1
    assert "the 'nats' extra: pip install " in child.stderr
