"""A broker, a result back end and a rate limiter back end for Dramatiq, in one directory."""

from importlib.util import find_spec

from stowq._errors import missing_extra

if find_spec("dramatiq") is None:
    raise missing_extra("dramatiq", "stowq.contrib.dramatiq")

from stowq.contrib.dramatiq._broker import Broker
from stowq.contrib.dramatiq._rate_limits import RateLimiterBackend
from stowq.contrib.dramatiq._results import ResultBackend

__all__ = ["Broker", "RateLimiterBackend", "ResultBackend"]
