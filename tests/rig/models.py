"""Runs a hypothesis state machine in a child whose wall clock libfaketime moves."""

import os
import select
import time
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from rig import faketime
from rig.sizes import FULL

SEEDS = range(40 if FULL else 1)


def environment(folder):
    """For the child. Its temporary folders go in `folder`."""
    return faketime.set_through(folder / "clock") | {
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # With it, threads spin for the interpreter's lock.
        "TMPDIR": str(folder),
    }


def move_clock(seconds):
    file = Path(os.environ["FAKETIME_TIMESTAMP_FILE"])
    before, draft = time.time(), file.with_suffix(".new")
    draft.write_text(f"{int(file.read_text()) + seconds:+}")
    draft.replace(file)
    assert time.time() - before >= seconds


def explore(machine, number, *, examples, steps):
    # libfaketime shifts the monotonic deadline of `clock_nanosleep`, which then fails.
    time.sleep = lambda seconds: select.select([], [], [], seconds)
    options = settings(
        max_examples=examples,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(number)(machine), settings=options)
