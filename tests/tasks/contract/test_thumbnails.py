"""The example in docs/examples/thumbnails, under a rain of signals."""

import io
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
from PIL import Image

from rig import signals
from rig.pages import ROOT
from rig.processes import free_port, wait_for_port
from rig.waiting import DEADLINE, eventually

UPLOADS = 504
ENDINGS = [(signals.KILL, "25"), (signal.SIGTERM, "25"), (signal.SIGTERM, "0")] * 2


def picture(number):
    """Its colour tells its thumbnail from the others."""
    file = io.BytesIO()
    Image.new("RGB", (480, 360), colour(number)).save(file, "JPEG")
    return file.getvalue()


def colour(number):
    return tuple(10 + 30 * (number // 8**place % 8) for place in range(3))


def test_every_upload_gets_its_thumbnail_while_workers_are_stopped_and_killed(
    location, tmp_path, children
):
    place = {
        "cwd": ROOT / "docs/examples/thumbnails",
        "env": {
            "THUMBNAILS_DATA": str(tmp_path / "data"),
            "THUMBNAILS_TASKS": location,
            "PYTHONDONTWRITEBYTECODE": "1",
        },
    }
    port = free_port()
    server = children.start(sys.executable, "-m", "uvicorn", "web:api", "--port", port, **place)
    pictures = [picture(number) for number in range(UPLOADS)]
    wait_for_port(server, port)

    def start_worker(grace):
        options = ["--processes", "2", "--concurrency", "2", "--grace", grace]
        return children.stowq("worker", "jobs:app", *options, **place)

    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=DEADLINE, trust_env=False) as web,
        ThreadPoolExecutor(2) as client,
    ):
        uploads = []
        for ending, grace in ENDINGS:
            # Each worker has pictures of its own to be stopped in, however far the last one got.
            fresh = pictures[len(uploads) :][: UPLOADS // len(ENDINGS)]
            uploads += [client.submit(web.post, "/thumbnails", content=body) for body in fresh]
            worker = start_worker(grace)
            eventually(lambda worker=worker: "succeeded" in worker.stderr)
            worker.signal(ending)
            assert worker.wait() == (signals.KILLED if ending == signals.KILL else 0)
        assert {upload.result().status_code for upload in uploads} == {202}
        links = [upload.result().headers["location"] for upload in uploads]

        start_worker("25")
        for number, link in enumerate(links):
            response = eventually(lambda link=link: (r := web.get(link)).status_code != 202 and r)
            thumbnail = Image.open(io.BytesIO(response.raise_for_status().content))
            assert thumbnail.size == (128, 96)
            pixel = zip(thumbnail.getpixel((64, 48)), colour(number), strict=True)
            assert all(abs(found - sent) < 10 for found, sent in pixel)
        assert len(list((tmp_path / "data/thumbnails").iterdir())) == UPLOADS

        not_an_image = web.post("/thumbnails", content=b"text").headers["location"]
        assert web.get(not_an_image).status_code == 422
        assert web.get("/thumbnails/guess").status_code == 404
