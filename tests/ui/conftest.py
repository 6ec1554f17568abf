import pytest

import stowq
from rig import needs


@pytest.fixture
def queue(tmp_path):
    with stowq.Queue(tmp_path / "jobs") as opened:
        yield opened


@pytest.fixture
def app(tmp_path):
    with stowq.Tasks(tmp_path / "tasks") as opened:
        yield opened


@pytest.fixture(scope="module")
def browser():
    chromium = needs.program("chromium")
    with needs.module("playwright.sync_api").sync_playwright() as playwright:
        # Nothing but the dashboard under test is ever looked up.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[offline])
