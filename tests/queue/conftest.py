"""Queues that close when the test ends, and `async def` tests on asyncio and on uvloop."""

import asyncio
import inspect
from concurrent.futures import Future
from contextlib import ExitStack
from threading import Thread

import pytest

import stowq
from rig import needs
from rig.systems import LOOPS
from rig.waiting import DEADLINE


@pytest.fixture
def path(tmp_path):
    return tmp_path / "queue"


@pytest.fixture
def open_queue(path):
    """Opens another handle on the test's queue, with any options."""
    with ExitStack() as handles:
        yield lambda **options: handles.enter_context(stowq.Queue(path, **options))


@pytest.fixture
def queue(open_queue):
    return open_queue()


@pytest.fixture
def reader(queue):
    return queue.reader()


class _Call(Future):
    def result(self, timeout=DEADLINE):
        return super().result(timeout)

    def keeps_waiting(self):
        """True if it has not returned after a while. A slow machine cannot make this false."""
        try:
            self.exception(0.05)
        except TimeoutError:
            return True
        return False


@pytest.fixture
def in_thread():
    """Starts a call in a thread, and returns its future."""

    def start(function, *args, **options):
        call = _Call()

        def run():
            try:
                call.set_result(function(*args, **options))
            except BaseException as error:
                call.set_exception(error)

        Thread(target=run, daemon=True).start()
        return call

    return start


@pytest.fixture
def calls():
    """How the test calls the queue: "sync", "asyncio" or "uvloop"."""
    return "sync"


@pytest.fixture(autouse=True)
def new_loop(calls):
    return needs.module("uvloop").new_event_loop if calls == "uvloop" else asyncio.new_event_loop


def pytest_generate_tests(metafunc):
    # The contract suite crosses the loops with its back ends by itself.
    if inspect.iscoroutinefunction(metafunc.function) and "backend" not in metafunc.fixturenames:
        metafunc.parametrize("calls", LOOPS)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    fixtures = pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    unhandled = []
    with asyncio.Runner(loop_factory=fixtures["new_loop"]) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: unhandled.append(context))
        runner.run(pyfuncitem.obj(**arguments))
    assert not unhandled
    return True
