"""The command, and the application under other servers."""

import asyncio
import signal
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import stowq
from rig import needs
from rig.waiting import eventually_async
from stowq.streams import create_app
from streams.servers import answer, refusal


def test_the_greeting_is_a_command_that_works(serve, tmp_path):
    needs.program("curl")
    server = serve(path=tmp_path / "it's my data", env={"STOWQ_API_KEY": ""})
    assert server.url.startswith("http://127.0.0.1:")
    subprocess.run(f"{server.greeting[2]} --noproxy '*' -fsS", shell=True, check=True)
    assert (server.path / "streams" / "events").is_dir()
    server.child.signal(signal.SIGINT)
    assert (server.child.wait(), server.child.stderr) == (0, "")


def test_a_port_in_use_is_an_error_and_not_shared(server, children, tmp_path):
    second = children.stowq("serve", tmp_path / "other", "--port", server.port)
    assert second.wait() == 1
    assert f"port {server.port} on 127.0.0.1 is in use" in second.stderr
    assert not (tmp_path / "other").exists()


def test_it_serves_https_and_takes_another_limit(serve, certificate):
    cert, key = certificate
    stream = serve("--tls-cert", cert, "--tls-key", key, "--max-body", "1KB").create("s")
    trusted = ssl.create_default_context(cafile=cert)
    answer(httpx.get(f"{stream.server.url}/health", verify=trusted, trust_env=False))
    assert stream.server.url.startswith("https:")
    stream.send(b"x" * 1000)
    refusal(stream.post(b"x" * 1001), 413)


def test_a_missing_extra_is_named(children, tmp_path):
    code = "import sys; sys.modules['granian'] = None; from stowq.cli import main; main()"
    child = children.start(sys.executable, "-c", code, "serve", tmp_path)
    assert child.wait() == 1
    assert "the 'server' extra: pip install " in child.stderr


@pytest.mark.parametrize(
    ("file", "content", "error", "text"),
    [
        ("streams.json", '{"format": 3}', stowq.Unsupported, "version 3.*up to 2"),
        ("streams.json", '{"format": 1, "str', stowq.Corrupt, "streams.json is damaged"),
        ("streams.json", '{"format": 1, "deleted": {"..": "0"}}', stowq.Corrupt, "no stream id"),
        ("streams/s/manifest", "", stowq.Corrupt, "no streams.json"),
        ("manifest", "", ValueError, "holds a queue"),
        ("api-key", "\n", ValueError, "api-key must hold a key"),
    ],
)
def test_a_directory_that_cannot_be_served_is_refused_unchanged(
    tmp_path, monkeypatch, file, content, error, text
):
    monkeypatch.delenv("STOWQ_API_KEY", raising=False)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(content)
    with pytest.raises(error, match=text):
        create_app(tmp_path)
    assert (tmp_path / file).read_text() == content


@pytest.mark.parametrize("option", [{"api_key": ""}, {"max_body": "1GB"}, {"read_timeout": 0}])
def test_a_wrong_option_is_named(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        create_app(tmp_path, **option)


def client_of(app):
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://app", headers={"X-API-Key": "k"}
    )


def test_it_can_be_mounted_in_another_application(tmp_path, receiver):
    streams = create_app(tmp_path, api_key="k")

    @asynccontextmanager
    async def site():
        async with (
            streams.running(),
            client_of(Starlette(routes=[Mount("/in", streams)])) as client,
        ):
            yield client

    async def main():
        async with site() as client:
            answer(await client.post("/in/admin/streams", json={"streamId": "s"}), 201)
            relay = {"endpointUrl": receiver.url}
            answer(await client.post("/in/admin/streams/s/relays", json=relay), 201)
            answer(await client.post("/in/streams/s/ingest", content=b"mounted"), 202)
            await eventually_async(lambda: receiver.bodies == [b"mounted"])
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def test_without_a_lifespan_it_starts_at_a_request_in_one_loop_after_another(tmp_path):
    app = create_app(tmp_path, api_key="k")

    async def post(route, **options):
        async with client_of(app) as client:
            return await client.post(route, **options)

    answer(asyncio.run(post("/admin/streams", json={"streamId": "s"})), 201)
    answer(asyncio.run(post("/streams/s/ingest", content=b"1")), 202)
