"""Celery's integration tests, with the broker and the result back end under test."""

import os
from functools import partial
from unittest.mock import patch
from urllib.parse import urlsplit

from celery.app.backends import BACKEND_ALIASES
from celery.contrib.testing.manager import Manager

PACKAGE = "celery"
FILES = [f"t/integration/test_{name}.py" for name in ("tasks", "canvas", "inspect")]
LEFT_OUT = {
    "it names made-up hosts": ["test_report_with_multiserver_result_backend"],
    "it clears its flag after it sends the task that sets it": [
        "test_replaced_task_nesting_level_0"
    ],
}
EXCEPTIONS = {
    "it looks for the result's channel among Redis's subscriptions": [
        "test_asyncresult_forget_cancels_subscription",
        "test_asyncresult_get_cancels_subscription",
    ],
    "it reads the chord's parts from a key in Redis": ["test_chord_on_error"],
}

pytest_plugins = ["celery.contrib.pytest"]

if place := os.environ.get("STOWQ_OUTSIDE_AT"):
    broker = backend = place
    if os.environ["STOWQ_OUTSIDE_ON"] == "stowq":
        import stowq.contrib.celery  # noqa: F401 - on Redis, Celery is as it comes

        # Many tests skip unless the back end's URL starts with "redis", since their tasks report
        # through a Redis. Under this second name they run, with their results in stowq.
        BACKEND_ALIASES["redis-free"] = BACKEND_ALIASES["stowq"]
        broker, backend = f"stowq://{place}", f"redis-free+stowq://{place}"
    redis = urlsplit(os.environ["STOWQ_OUTSIDE_REDIS"])
    os.environ.update(TEST_BROKER=broker, TEST_BACKEND=backend, WORKER_LOGLEVEL="INFO")
    os.environ.update(REDIS_HOST=redis.hostname, REDIS_PORT=str(redis.port))


def _wait_until_idle(manager, plain=Manager.wait_until_idle):
    """After each test. There is one worker, so it need not wait a second for others' replies."""
    control = manager.app.control
    with patch.object(control, "inspect", partial(control.inspect, limit=1, timeout=10)):
        plain(manager)


Manager.wait_until_idle = _wait_until_idle
