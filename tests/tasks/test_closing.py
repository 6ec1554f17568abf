"""Closing an application, or cancelling a worker's start, while something is under way."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import stowq
from rig.waiting import DEADLINE
from stowq._os.waiting import Flag


@pytest.mark.parametrize("closer", ["thread", "signal"])
@pytest.mark.parametrize("call", ["result", "result_async"])
def test_a_close_ends_the_wait_for_a_result(app, monkeypatch, call, closer):
    job, sleep = app.task(name="one")(lambda: 1).enqueue(), call.replace("result", "wait")
    real_sleep = getattr(Flag, sleep)

    def close_and_sleep(flag, timeout):
        monkeypatch.setattr(Flag, sleep, real_sleep)
        if closer == "signal":
            signal.raise_signal(signal.SIGUSR1)
        else:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(app.close)
        assert flag.is_set
        return real_sleep(flag, timeout)

    monkeypatch.setattr(Flag, sleep, close_and_sleep)
    earlier = signal.signal(signal.SIGUSR1, lambda *_: app.close())
    try:
        with pytest.raises(stowq.Closed):
            job.result(3) if call == "result" else asyncio.run(job.result_async(3))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    with app.worker(processes=0):
        assert job.result(DEADLINE) == 1


@pytest.mark.parametrize("processes", [0, 1])
def test_a_worker_goes_on_after_a_close(app, trail, processes):
    @app.task
    def slow() -> int:
        trail.note("started")
        trail.wait_at_gate()
        return 1

    job = slow.enqueue()
    with app.worker(processes=processes):
        trail.wait_for(1)
        app.close()
        trail.open_gate()
        assert (job.result(DEADLINE), job.attempts) == (1, 1)
        assert slow.enqueue().result(DEADLINE) == 1


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("when", ["at once", "in a hook"])
def test_a_cancelled_start_leaves_no_worker(app, trail, processes, when):
    @app.on_startup
    def slow_start():
        trail.note("starting")
        trail.wait_at_gate()

    async def cancel_the_start():
        entering = asyncio.create_task(worker.__aenter__())
        await asyncio.sleep(0)
        if when == "in a hook":
            await asyncio.to_thread(trail.wait_for, 1)
        entering.cancel()
        await asyncio.sleep(0)
        trail.open_gate()
        with pytest.raises(asyncio.CancelledError):
            await entering

    worker = app.worker(processes=processes)
    asyncio.run(cancel_the_start())
    try:
        assert worker.pid is None
        worker.start()  # It would raise if the first still ran.
    finally:
        worker.stop()
