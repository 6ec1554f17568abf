"""`Steps`: the parts of a job that run once to success, however often the job is attempted."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import msgspec

from stowq._errors import DecodeError
from stowq.tasks import _values
from stowq.tasks._errors import UnstorableStep
from stowq.tasks._signature import Signature, signature_of
from stowq.tasks._store import notes
from stowq.tasks._store.jobs import JobStore

# Beside a result, its record has the time.
_OVERHEAD_BYTES = 64
_REMEMBERED_TYPES = 1000

_by_annotation: dict[object, Signature] = {}


class Steps:
    """Those of one attempt. Making it reads what earlier attempts have stored."""

    def __init__(self, store: JobStore, job: str) -> None:
        self._store, self._job = store, job
        self._results = notes.step_results(store, job)

    def has(self, name: str) -> bool:
        return name in self._results

    def result(self, name: str, function: Callable[..., Any]) -> Any:
        try:
            return _decode(_signature(name, function), self._results[name])
        except msgspec.DecodeError as error:
            raise DecodeError(
                f"the stored result of the step {name!r} does not fit its function's return type: "
                f"{error}; give the step another name to run it again"
            ) from None

    def store(self, name: str, function: Callable[..., Any], value: Any) -> Any:
        """Returns `value` as a retry will get it, so that the first attempt sees no other."""
        signature, most = _signature(name, function), self._store.backend.results.max_bytes
        try:
            if inspect.iscoroutine(value):
                value.close()
                raise TypeError("it is a coroutine, so use `await step_async(...)`")
            body = signature.encode_result(value) if signature else _values.encode_loosely(value)
            if len(body) > most - _OVERHEAD_BYTES:
                raise ValueError(f"it has {len(body):,} bytes, over the {most:,} allowed")
            value = _decode(signature, raw := msgspec.Raw(body))
        except Exception as error:
            raise UnstorableStep(
                f"the step {name!r} ran, but its result cannot be stored: {error}"
            ) from None
        self._results[name] = stored = notes.put_step(self._store, self._job, name, raw)
        return value if stored is raw else self.result(name, function)


def _signature(name: str, function: Callable[..., Any]) -> Signature | None:
    """None for a function that cannot tell, as many that are written in C."""
    plain = getattr(function, "__func__", function)
    with suppress(NameError, TypeError):  # An annotation may be undefined, or have no hash.
        if type(plain) is FunctionType and not hasattr(plain, "__wrapped__"):
            return _returning(plain.__annotations__.get("return", Any), plain.__globals__)
    with suppress(TypeError, ValueError):
        return signature_of(name, function)
    return None


def _returning(annotation: Any, namespace: dict[str, Any]) -> Signature:
    """Reading a signature costs as much as a step's sync, so it is done once for each type."""
    if (found := _by_annotation.get(key := (annotation, id(namespace)))) is None:
        if len(_by_annotation) >= _REMEMBERED_TYPES:
            _by_annotation.clear()
        # A stand-in, which keeps `namespace` and so its id alive, but no step's closure.
        function = FunctionType((lambda: None).__code__, namespace)
        function.__annotations__ = {"return": annotation}
        found = _by_annotation[key] = Signature("step", function)
    return found


def _decode(signature: Signature | None, body: msgspec.Raw) -> Any:
    return signature.decode_result(body) if signature else _values.decoder(Any)(body)
