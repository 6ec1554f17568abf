"""The examples of 0.1's docs, unchanged.

docs.tar.gz is `git archive 63d3c2f README.md 'docs/*.md' docs/examples`. An example may break only
on purpose, with an upgrade step in CHANGELOG.md, which its test here then takes.
"""

import io
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from PIL import Image

from rig import jetstream, needs, pages
from rig.processes import free_port, wait_for_port
from rig.waiting import DEADLINE, eventually

ARCHIVE = Path(__file__).with_name("docs.tar.gz")
PAGES = [
    "README.md",
    "docs/asyncio.md",
    "docs/bus.md",
    "docs/cli.md",
    "docs/delivery.md",
    "docs/django.md",
    "docs/format.md",
    "docs/limits.md",
    "docs/monitoring.md",
    "docs/operations.md",
    "docs/outbox.md",
    "docs/queue.md",
    "docs/streams.md",
    "docs/tasks.md",
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    subprocess.run(["tar", "--warning=no-timestamp", "-xf", ARCHIVE], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(root, page, tmp_path):
    pages.run(root / page, tmp_path)


def test_the_nats_example_runs(root, request, tmp_path):
    cluster = jetstream.shared(request.config, jetstream.Cluster)
    printed = pages.run(
        root / "docs/scaling.md",
        tmp_path,
        run_by="tests/nats/test_cluster.py",
        replace={"nats://host:4222/jobs": f"{cluster.url}/{jetstream.new_name()}"},
    )
    assert printed == ["17.png", "18.png", "19.png"]


def test_the_curl_commands_relay_a_webhook(root, children, tmp_path):
    needs.program("curl")
    blocks = [block for block in pages.blocks(root / "docs/streams.md") if block.run_by]
    start, *steps = (block.code for block in blocks if block.language == "sh")
    port, place = free_port(), {"cwd": tmp_path, "env": {"STOWQ_API_KEY": "", "no_proxy": "*"}}
    wait_for_port(children.stowq(*start.split()[1:], "--port", port, **place), port)
    script = 'curl() { command curl --fail-with-body -sS "$@"; echo; }\n' + "\n".join(steps)
    shell = children.start("bash", "-euc", script.replace("5000", str(port)), **place)
    printed = "\n".join(shell.finish())
    shown = "".join(block.code for block in blocks if block.language == "json").splitlines()
    patterns = [".*".join(map(re.escape, line.split("..."))) for line in shown]
    assert [bool(re.search(pattern, printed)) for pattern in patterns] == [True] * 3, printed


def test_the_demo_loses_nothing(root, children):
    demo = children.start(sys.executable, root / "docs/examples/hash_files.py", root / "docs")
    assert ["lost", "0"] in map(str.split, demo.finish())


def test_the_thumbnail_service_makes_a_thumbnail(root, children, tmp_path):
    place = {"cwd": root / "docs/examples/thumbnails", "env": {"THUMBNAILS_DATA": str(tmp_path)}}
    port, photo = free_port(), io.BytesIO()
    Image.new("RGB", (480, 360)).save(photo, "JPEG")
    children.stowq("worker", "jobs:app", "--processes", 2, **place)
    server = children.start(sys.executable, "-m", "uvicorn", "web:api", "--port", port, **place)
    wait_for_port(server, port)
    url = f"http://127.0.0.1:{port}"
    with httpx.Client(base_url=url, timeout=DEADLINE, trust_env=False) as web:
        link = web.post("/thumbnails", content=photo.getvalue()).headers["location"]
        made = eventually(lambda: (answer := web.get(link)).status_code != 202 and answer)
    assert Image.open(io.BytesIO(made.raise_for_status().content)).size == (128, 96)
