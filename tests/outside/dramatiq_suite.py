"""Dramatiq's tests, each with the broker and the back ends under test in place of its own.

The source package has the tests but not their fixtures, so those are here.
"""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from tempfile import mkdtemp

import dramatiq
import pytest
from dramatiq.brokers import redis as redis_module
from dramatiq.brokers.redis import RedisBroker
from dramatiq.rate_limits.backends import RedisBackend as RedisCounters
from dramatiq.results.backends import RedisBackend as RedisResults

from stowq.contrib.dramatiq import Broker, RateLimiterBackend, ResultBackend

PACKAGE = "dramatiq"
# The other files test RabbitMQ, the stub, or parts that use no broker.
FILES = [
    f"tests/test_{name}.py"
    for name in (
        *("actors", "barrier", "broker", "bucket_rate_limiter", "callbacks", "cli", "composition"),
        *("concurrent_rate_limiter", "encoders", "generic_actors", "messages", "redis", "results"),
        *("window_rate_limiter", "worker"),
    )
]
LEFT_OUT = {
    "it makes a client for RabbitMQ or Redis at the usual port": [
        "test_broker_uses_rabbitmq_if_not_set",
        "test_can_instantiate_brokers_without_middleware",
        "test_redis_broker_can_connect_via_*",
    ],
    "it reaches into the stub broker's queue in memory": [
        "test_actors.py::test_actors_can_be_sent_messages",
        "test_worker_handles_non_numeric_eta_and_logs_warning",
        "test_worker_handles_none_eta",
    ],
}
EXCEPTIONS = {
    "it uses Redis's keys, or the Redis broker's own methods and message ids": [
        "test_redis_unacked_messages_can_be_requeued",
        "test_redis_messages_can_be_dead_lettered",
        "test_redis_dead_lettered_messages_are_cleaned_up",
        "test_redis_messages_belonging_to_missing_actors_are_rejected",
        "test_redis_requeues_unhandled_*",
        "test_redis_consumer_*",
        "test_redis_join_race_condition",
    ],
}


def prepare(source):
    # The package is imported by the workers that the tests start, too.
    (source / "tests/__init__.py").write_text(f"import {__name__}\n{__name__}.stand_in()\n")
    (source / "tests/common.py").write_text(f"from {__name__} import *\n")


def stand_in():
    redis_module.RedisBroker = lambda **options: _broker(os.environ["STOWQ_OUTSIDE_AT"], **options)


def _broker(place, **options):
    if os.environ["STOWQ_OUTSIDE_ON"] == "redis":
        return RedisBroker(url=place, **options)
    return Broker(place, **options)


# What the tests import from `common`.

RABBITMQ_CREDENTIALS = None
skip_on_pypy = skip_on_windows = pytest.mark.skipif(False, reason="this is CPython on Linux")
skip_in_ci = pytest.mark.skipif(os.environ.get("CI") == "true", reason="it needs a quiet machine")


@contextmanager
def worker(broker, **options):
    started = dramatiq.Worker(broker, **options)
    started.start()
    try:
        yield started
    finally:
        started.stop()


@pytest.fixture
def _place():
    """An empty Redis or directory."""
    place = os.environ["STOWQ_OUTSIDE_AT"]
    if os.environ["STOWQ_OUTSIDE_ON"] == "stowq":
        return mkdtemp(dir=place)
    RedisBroker(url=place).client.flushall()
    return place


def _show_dead_letters(broker):
    """As the stub does: it lists them, and its `join` raises the error of the first."""
    broker.dead_letters, broker.fail_fast_default, errors = [], True, []
    plain_join = broker.join

    class Listener(dramatiq.Middleware):
        def before_nack(self, _, message):
            broker.dead_letters.append(message)
            # Not the error itself, since one test looks for references to that.
            error = message._exception or Exception()
            errors.append(copy := type(error).__new__(type(error), *error.args))
            vars(copy).update(vars(error))

    def join(queue_name, *, fail_fast=None, timeout=30_000):
        plain_join(queue_name, timeout=timeout)
        if errors and (broker.fail_fast_default if fail_fast is None else fail_fast):
            raise errors[0]

    broker.add_middleware(Listener())
    broker.join = join


@pytest.fixture(autouse=True)
def stub_broker(_place):
    """Every test has it, so that none falls back on Dramatiq's default broker."""
    broker = _broker(_place)
    _show_dead_letters(broker)
    broker.emit_after("process_boot")
    dramatiq.set_broker(broker)
    yield broker
    broker.close()


@pytest.fixture
def stub_worker(stub_broker):
    with worker(stub_broker, worker_timeout=100, worker_threads=32) as started:
        yield started


@pytest.fixture
def redis_broker(stub_broker):
    stub_broker.fail_fast_default = False
    return stub_broker


@pytest.fixture
def redis_worker(stub_worker):
    return stub_worker


@pytest.fixture
def result_backend(_place):
    return RedisResults(url=_place) if "://" in _place else ResultBackend(_place)


@pytest.fixture
def redis_result_backend(result_backend):
    return result_backend


@pytest.fixture
def rate_limiter_backend(_place):
    return RedisCounters(url=_place) if "://" in _place else RateLimiterBackend(_place)


@pytest.fixture
def start_cli():
    started = []

    def start(broker, *, extra_args=(), **options):
        command = [sys.executable, "-m", "dramatiq", broker, *extra_args]
        started.append(subprocess.Popen(command, start_new_session=True, **options))
        return started[-1]

    yield start
    for each in started:
        with suppress(ProcessLookupError):
            os.killpg(each.pid, signal.SIGKILL)
        each.wait()
