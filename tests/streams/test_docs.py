import re
import sys

from rig import needs, pages
from rig.processes import free_port
from streams.servers import answer

PAGE = "docs/streams.md"
THIS_TEST = "tests/streams/test_docs.py"


def test_the_curl_commands_take_a_user_from_nothing_to_a_relayed_webhook(children, tmp_path):
    needs.program("curl")
    own = [block for block in pages.blocks(PAGE) if block.run_by == THIS_TEST]
    start, *steps = (block.code for block in own if block.language == "sh")
    port = str(free_port())
    env = {"STOWQ_API_KEY": "", "no_proxy": "*"}
    server = children.stowq(*start.split()[1:], "--port", port, cwd=tmp_path, env=env)
    assert server.line().endswith(port)
    script = 'curl() { command curl --fail-with-body -sS "$@"; echo; }\n' + "\n".join(steps)
    shell = ("bash", "-euo", "pipefail", "-c", script.replace("5000", port))
    printed = "\n".join(children.start(*shell, cwd=tmp_path, env=env).finish())
    shown = [block.code for block in own if block.language == "json"]
    assert shown
    for line in "".join(shown).splitlines():
        assert re.search(".*".join(map(re.escape, line.split("..."))), printed), (line, printed)


def test_the_page_names_every_route_and_field(server):
    page = "".join((pages.ROOT / each).read_text() for each in (PAGE, "docs/relays.md"))
    document = answer(server.admin.get("/openapi.json"))
    for path in (each for each in document["paths"] if "/groups" not in each):
        tail = path.replace("{streamId}", "{id}").replace("{configId}", "{n}")
        assert f"{tail.removeprefix('/admin/streams/{id}')}`" in page, path
    for name in ("NewStream", "NewRelay", "SecretRotation", "StreamMetrics"):
        for field in document["components"]["schemas"][name]["properties"]:
            assert f"`{field}`" in page


def test_the_example_receiver_takes_signed_deliveries_and_no_others(children, new_stream):
    secret, port = "whsec_" + "A" * 32, free_port()
    example = pages.ROOT / "docs/examples/webhook_receiver.py"
    receiver = children.start(sys.executable, example, port, env={"SIGNING_SECRET": secret})
    url = receiver.line().split()[-1]
    stream = new_stream()
    for fields in ({"signingSecret": secret}, {"retryAttempts": 1}):
        answer(stream.call("POST", "/relays", json={"endpointUrl": url, **fields}), 201)
    stream.send(b"hello")
    assert receiver.line().endswith("b'hello'")
    assert stream.failures(2) == ["HTTP 401 Unauthorized"]
    stream.wait_for(relayed=1)
    answer(stream.call("POST", "/relays/1/replay", json={"from": "2000-01-01T00:00:00Z"}))
    assert receiver.line().endswith("seen before")
