"""A reader who follows docs/tutorial.md, with its own files and commands."""

import os
import re
import shlex
import signal
import sys
from collections import deque
from pathlib import Path

import httpx

from rig import needs, pages
from rig.processes import free_port, wait_for_port
from rig.waiting import DEADLINE, eventually

PAGE = "docs/tutorial.md"
TEXT = (pages.ROOT / PAGE).read_text()
# A terminal's prompt ends the line that curl leaves open.
CURL = 'curl() { command curl -q --noproxy "*" -sS "$@"; echo; }\n'


def pattern(shown):
    return ".*".join(map(re.escape, shown.split("...")))


class Reader:
    """Saves the page's files, and takes its other blocks in their order."""

    def __init__(self, children, folder):
        self.port = free_port()
        self.unread = deque()
        self._children, self._folder = children, folder
        self._log_read = 0
        for block in pages.blocks(PAGE):
            if block.title:
                (folder / block.title).write_text(block.code)
            elif block.run_by:
                self.unread.append(block.code.replace("8000", str(self.port)))

    def start(self, *command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return self._children.start(*command, cwd=self._folder, env={"PATH": path})

    def opens_terminal(self, *more):
        return self.start(*shlex.split(self.unread.popleft()), *more)

    def types(self):
        return self.start("bash", "-euc", CURL + self.unread.popleft()).finish()

    def types_and_compares(self):
        printed, shown = "\n".join(self.types()) + "\n", self.unread.popleft()
        assert re.fullmatch(pattern(shown), printed), f"{printed}is not\n{shown}"

    def waits_for_log(self, program):
        shown = self.unread.popleft()

        def logged():
            assert program.alive, program.stderr
            return re.compile(pattern(shown)).search(program.stderr, self._log_read)

        self._log_read = eventually(logged, what=shown).end()


def mend_in_the_dashboard(link):
    """Makes the requests of the pages and buttons, which tests/ui/test_browser.py presses."""
    url, token = re.search(r"(http\S+)#token=(\S+)", link).groups()
    headers = {"authorization": f"Bearer {token}"}
    with httpx.Client(base_url=url, headers=headers, timeout=DEADLINE, trust_env=False) as client:

        def ask(view, **fields):
            return client.get(f"api/{view}", params=fields).raise_for_status().json()

        dead, retried, _ = (ask("job", id=each["id"]) for each in ask("jobs")["jobs"])
        assert (dead["state"], retried["name"]) == ("dead", "lin@example.com")
        assert "the mail server is down" in str(retried["failures"])

        place = {"queue": dead["queue"], "position": dead["position"]}
        wrong, right = re.search(r"Change `(.+?)` to `(.+?)`", TEXT).groups()
        text = ask("message", **place)["body"].replace(wrong, right)
        client.post("api/edit-letter", json=place | {"text": text}).raise_for_status()


def test_the_tutorial_leads_from_an_empty_folder_to_a_mended_job(children, tmp_path):
    needs.program("curl")
    reader = Reader(children, tmp_path)

    web = reader.opens_terminal()
    wait_for_port(web, reader.port)
    reader.types_and_compares()
    web.kill()
    web = reader.start(*web.process.args)
    wait_for_port(web, reader.port)

    worker = reader.opens_terminal()
    reader.waits_for_log(worker)
    reader.types_and_compares()

    reader.types_and_compares()  # The outage begins.
    reader.waits_for_log(worker)
    reader.types()
    reader.waits_for_log(worker)

    reader.types_and_compares()  # The mistyped address.
    reader.waits_for_log(worker)
    dashboard = reader.opens_terminal("--port", 0)
    mend_in_the_dashboard(dashboard.line())
    reader.waits_for_log(worker)
    reader.types_and_compares()

    assert not reader.unread
    for program in (web, worker, dashboard):
        program.signal(signal.SIGINT)
    for program in (web, worker, dashboard):
        program.wait()
        assert "Traceback" not in program.stderr


def test_the_dashboard_has_the_pages_and_buttons_that_the_tutorial_names():
    scripts = "".join(file.read_text() for file in pages.ROOT.glob("python/stowq/ui/**/*.js"))
    labels = re.findall(r"\*\*(.+?)\*\*", TEXT)
    assert labels
    assert [label for label in labels if f'"{label}"' not in scripts] == []
