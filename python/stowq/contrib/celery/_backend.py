"""Celery's result back end."""

import logging
from collections.abc import Sequence
from typing import Any

from celery import states
from celery.backends.asynchronous import AsyncBackendMixin
from celery.backends.base import BaseKeyValueStoreBackend
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import GroupResult, allow_join_result
from kombu.utils.encoding import bytes_to_str, ensure_bytes

from stowq import DiskFull, Stalled
from stowq.contrib._broker.values import Transaction
from stowq.contrib.celery._broker import open_broker
from stowq.contrib.celery._chords import Chord
from stowq.contrib.celery._waits import ResultConsumer

_log = logging.getLogger("stowq")


class Backend(BaseKeyValueStoreBackend, AsyncBackendMixin):
    key_t = staticmethod(bytes_to_str)
    supports_autoexpire = True
    supports_native_join = True
    supports_result_compression = True
    supports_failure_expires = True

    def __init__(self, url: str | None = None, **kwargs: Any) -> None:
        super().__init__(url=url, **kwargs)
        conf = self.app.conf
        self.broker = open_broker(url, conf.get("result_backend_transport_options") or {})
        self._failure_ttl = self._ttl(conf.get("result_failure_expires"))
        self._chord_ttl = self._ttl(conf.get("result_chord_expires"))
        self.result_consumer = ResultConsumer(
            self, self.app, self.accept, self._pending_results, self._pending_messages
        )

    def __reduce__(self, args: Any = (), kwargs: Any = None) -> Any:
        return super().__reduce__(args, dict(kwargs or {}, url=self.url, expires=self.expires))

    def exception_safe_to_retry(self, exc: BaseException) -> bool:
        return isinstance(exc, DiskFull | Stalled)

    def get(self, key: str) -> bytes | None:
        return self.broker.values.get(key)

    def mget(self, keys: Sequence[str]) -> list[bytes | None]:
        found = self.broker.values.get_many(keys)
        return [found.get(key) for key in keys]

    def set(self, key: str, value: str | bytes) -> None:
        self.broker.values.set(key, ensure_bytes(value), self.expires or None)

    def delete(self, key: str) -> None:
        self.broker.values.delete(key)

    def _set_with_state(self, key: str, value: str | bytes, state: str) -> None:
        if state == states.FAILURE:
            self.broker.values.set(key, ensure_bytes(value), self._failure_ttl)
        elif state == states.RETRY:
            self._set_unless_ready(key, ensure_bytes(value))
        else:
            self.set(key, value)

    def _set_unless_ready(self, key: str, value: bytes) -> None:
        # Celery sends a retry before it stores that state, so the next run may have ended by now.
        def change(transaction: Transaction) -> None:
            stored = transaction.get(key)
            if stored is None or self.decode(stored)["status"] not in states.READY_STATES:
                transaction.set(key, value, self.expires or None)

        self.broker.values.change(change)

    def _ttl(self, setting: Any) -> float | None:
        return (self.expires if setting is None else self.prepare_expires(setting)) or None

    # Chords

    def apply_chord(self, header_result_args: Any, body: Any, **kwargs: Any) -> None:
        # The parts' outcomes are a flat list, so the shape of nested groups is stored. A header
        # that is not a plain list is a generator, which must not be used up here.
        results = header_result_args[1]
        if type(results) in (list, tuple) and any(isinstance(it, GroupResult) for it in results):
            self.app.GroupResult(*header_result_args).save(backend=self)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        self._chord(group_id).set_size(chord_size)

    def add_to_chord(self, group_id: str, result: Any) -> None:
        self._chord(group_id).grow()

    def on_chord_part_return(self, request: Any, state: str, result: Any, **kwargs: Any) -> None:
        if not (request.group and request.id):
            return
        chord = self._chord(request.group)
        outcome = ensure_bytes(self.encode([request.id, state, self.encode_result(result, state)]))
        if (outcomes := chord.end_part(request.group_index, request.id, outcome)) is None:
            return
        body = maybe_signature(request.chord, app=self.app)
        try:
            self._send_body(body, self._results_of(request.group, outcomes))
        except ChordError as error:
            _log.exception("the chord %s has failed", request.group)
            self.chord_error_from_stack(body, error)
        chord.finish()

    def _chord(self, group_id: str) -> Chord:
        return Chord(self.broker.values, self.get_key_for_chord(group_id), self._chord_ttl)

    def _results_of(self, group_id: str, outcomes: list[bytes]) -> Any:
        try:
            if (header := self.restore_group(group_id)) is None:
                return [self._result_in(outcome) for outcome in outcomes]
            header.on_ready()  # Every part has ended, even one that has stored no result.
            with allow_join_result():
                return header.join_native(timeout=self.app.conf.result_chord_join_timeout)
        except ChordError:
            raise
        except Exception as error:
            raise ChordError(f"Join error: {error!r}") from None

    def _result_in(self, outcome: bytes) -> Any:
        task_id, state, result = self.decode(outcome)
        if state in states.EXCEPTION_STATES:
            result = self.exception_to_python(result)
        if state in states.PROPAGATE_STATES:
            raise ChordError(f"Dependency {task_id} raised {result!r}") from result
        return result

    def _send_body(self, body: Any, results: Any) -> None:
        try:
            body.delay(results)
        except Exception as error:
            raise ChordError(f"Callback error: {error!r}") from None
