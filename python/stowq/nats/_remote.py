"""`_backend.location.Remote`: how upper layers open what a URL names."""

from contextlib import closing
from typing import Any

from stowq._backend import bus, queue, tasks
from stowq._backend.front.arguments import check_durability
from stowq._errors import NotFound
from stowq.nats import _bus, _tasks
from stowq.nats._client import address, namespace
from stowq.nats._queue.queue import Queue


def open_queue(url: str, /, **options: Any) -> queue.Queue[Any]:
    return Queue(url, **options)


def open_bus(url: str, /, *, durability: str = "disk", create: bool = True) -> bus.BusStorage:
    check_durability(durability)
    return _bus.BusStorage(address.parse(url), create)


def open_tasks(url: str, /, *, create: bool = True) -> tasks.Store:
    return _tasks.Store(address.parse(url), create)


def kind(url: str, /) -> namespace.Kind | None:
    try:
        with closing(namespace.open_namespace(address.parse(url), None, create=False)) as opened:
            return opened.get().marker.kind
    except NotFound:
        return None


def queues(url: str, /) -> dict[str, str]:
    with closing(namespace.open_namespace(address.parse(url), None, create=False)) as opened:
        if opened.get().marker.kind == "bus":
            places = opened.call(_bus.partitions_of)
        else:
            places = {name: name for name in opened.call(namespace.Namespace.inner_queues)}
    return {name: address.url_below(url, place) for name, place in places.items()}
