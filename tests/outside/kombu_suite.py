"""The tests that kombu's transports share, with the transport under test."""

import os
from tempfile import mkdtemp

import kombu
import pytest
import redis

import stowq.contrib.celery  # noqa: F401

PACKAGE = "kombu"
FILES = ["t/integration/test_shared.py"]
# The failover class is not among those below: it needs servers at several addresses.
LEFT_OUT = {}
EXCEPTIONS = {}

_SHARED = """
from . import common, test_redis

class test_basics(common.BasicFunctionality): pass
class test_exchanges(common.BaseExchangeTypes): pass
class test_expiry(common.BaseTimeToLive): pass
class test_messages(common.BaseMessage): pass
class test_event_loop(common.BaseEventLoop): pass
class test_priority(common.BasePriority): PRIORITY_ORDER = "desc"
class test_priority_as_for_redis(test_redis.test_RedisPriority): pass
"""


def prepare(source):
    (source / FILES[0]).write_text(_SHARED)


@pytest.fixture
def connection():
    place = os.environ["STOWQ_OUTSIDE_AT"]
    if os.environ["STOWQ_OUTSIDE_ON"] == "stowq":
        return kombu.Connection(f"stowq://{mkdtemp(dir=place)}")
    redis.Redis.from_url(place).flushall()
    return kombu.Connection(place)


@pytest.fixture
def invalid_connection():
    if os.environ["STOWQ_OUTSIDE_ON"] == "stowq":
        return kombu.Connection(f"stowq://{__file__}/celery")
    return kombu.Connection("redis://127.0.0.1:1")  # Nothing else listens in this namespace.
