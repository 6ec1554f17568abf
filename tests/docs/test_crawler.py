import itertools
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rig.pages import ROOT
from rig.waiting import DEADLINE, eventually

CRAWLER = ROOT / "docs" / "examples" / "crawler.py"
LINKS = {
    "/": ["a", "/b#top", "/moved", "mailto:nobody", "http://["],
    "/a": ["/", "b"],
    "/b": ["/a"],
    "/c": [],
}


class Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Page)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.times, self.paths = [], []
        self.hangs_at, self.may_answer = None, threading.Event()

    def pages(self):
        return {self.page(path) for path in LINKS}

    def page(self, path):
        links = "".join(f'<a href="{link}">link</a>' for link in LINKS[path])
        return f"<h1>{self.url} {path}</h1>{links}".encode()


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.times.append(time.time())
        site.paths.append(self.path)
        if self.path == site.hangs_at:
            site.may_answer.wait(DEADLINE)
        with suppress(ConnectionError):  # The crawler was killed.
            self.send_response(200 if self.path in LINKS else 301)
            self.send_header(*(("Content-Type", "text/html") if self.path in LINKS else MOVED))
            self.end_headers()
            self.wfile.write(site.page(self.path) if self.path in LINKS else b"")

    def log_message(self, *args):
        pass


MOVED = "Location", "/c"


@pytest.fixture
def sites():
    with ExitStack() as stack:
        sites = [stack.enter_context(Site()) for _ in range(3)]
        for site in sites:
            threading.Thread(target=site.serve_forever, args=(0.01,)).start()
            stack.callback(site.shutdown)
            stack.callback(site.may_answer.set)
        yield sites


def test_it_is_killed_and_resumed_and_politely_fetches_every_page(children, tmp_path, sites):
    command = sys.executable, CRAWLER, tmp_path / "crawl", *(site.url for site in sites)
    begun, hanging = time.time(), sites[0]
    hanging.hangs_at = "/a"
    crawler = children.start(*command)
    eventually(lambda: "/a" in hanging.paths)
    crawler.kill()
    hanging.may_answer.set()
    assert children.start(*command).finish()[-1].startswith("12 pages")

    stored = {page.read_bytes() for page in (tmp_path / "crawl/pages").iterdir()}
    assert stored == set().union(*(site.pages() for site in sites))
    assert Counter(hanging.paths)["/a"] == 2
    for site in sites:
        assert set(site.paths) == {*LINKS, "/moved"}
        # A request is sent at some time between its job's start and the next one's.
        assert all(moment >= begun + number for number, moment in enumerate(site.times))
        for (first, early), (last, late) in itertools.combinations(enumerate(site.times), 2):
            assert late - early >= last - first - 1


def test_a_kill_gives_a_host_no_extra_request(children, tmp_path, sites):
    spent, fresh, _ = sites
    command = sys.executable, CRAWLER, tmp_path / "crawl", "--rate", "3/h"
    crawler = children.start(*command, spent.url)
    eventually(lambda: len(spent.paths) == 3)
    crawler.kill()
    children.start(*command, fresh.url)
    eventually(lambda: len(fresh.paths) == 3)
    assert len(spent.paths) == 3
