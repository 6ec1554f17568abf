"""A kombu message as it is stored: JSON around the body, which Celery's serializer has made."""

from base64 import b64encode
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

from kombu.utils.json import dumps, loads

from stowq import Item, Record

Payload: TypeAlias = dict[str, Any]

# A worker keeps a shorter wait in its memory, where `inspect scheduled` sees it.
_LONGEST_IN_MEMORY = timedelta(minutes=1)
_MOST_PRIORITY = 100


def pack(payload: Payload, direction: int) -> Item[bytes]:
    """`direction` is 1 if a higher priority goes first, and -1 if a lower one does."""
    headers, properties = payload["headers"], payload["properties"]
    if not isinstance(body := payload["body"], str | None):
        properties = {**properties, "body_encoding": "base64"}
        payload = {**payload, "body": b64encode(body).decode(), "properties": properties}
    value = dumps(payload).encode()
    priority = direction * max(0, min(int(properties.get("priority") or 0), _MOST_PRIORITY))
    if "task" in headers and "id" in headers:
        # A task's expiry is left to the worker, which marks it revoked and tells its chord.
        names = {"task": str(headers["task"]), "id": str(headers["id"])}
        delay = eta_beyond(headers, _LONGEST_IN_MEMORY)
        return Item(value, headers=names, priority=priority, delay=delay)
    if (milliseconds := properties.get("expiration")) is None:
        return Item(value, priority=priority)
    return Item(value, priority=priority, expires=max(float(milliseconds), 0) / 1000)


def unpack(record: Record[Any]) -> Payload:
    """It raises whatever comes of a value that `pack` did not make."""
    payload: Payload = loads(record.raw) if record.codec == "bytes" else record.value
    payload["properties"].setdefault("delivery_info", {})
    return payload


def eta_beyond(headers: dict[str, Any], wait: timedelta) -> datetime | None:
    """When a task is due, if that is more than `wait` from now."""
    if "task" not in headers or not isinstance(text := headers.get("eta"), str):
        return None
    try:
        eta = datetime.fromisoformat(text)
    except ValueError:  # The worker reports it.
        return None
    eta = eta.replace(tzinfo=eta.tzinfo or UTC)  # As a worker reads it, whatever its own zone.
    return eta if eta - datetime.now(UTC) > wait else None
