"""Which queues an exchange sends to, for every process."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from stowq.contrib._broker.values import Transaction, Values

_PREFIX = "binding:"


class Address(NamedTuple):
    """A queue. A temporary one has an id, since several may have had its name."""

    name: str
    temporary_id: str | None = None


class Binding(NamedTuple):
    exchange: str
    routing_key: str
    queue: Address
    exchange_type: str = "direct"


class Bindings:
    def __init__(self, values: Values) -> None:
        self._values = values

    def of(self, exchange: str) -> list[Binding]:
        return self._under(_PREFIX + json.dumps([exchange])[:-1])

    def all(self) -> list[Binding]:
        return self._under(_PREFIX)

    def add(self, binding: Binding) -> None:
        key, value = _key(binding), binding.exchange_type.encode()
        if self._values.get(key) != value:  # Each new connection declares its queues again.
            self._values.set(key, value)

    def remove(self, bindings: Iterable[Binding]) -> None:
        def delete(transaction: Transaction) -> None:
            for key in keys:
                transaction.delete(key)

        if keys := [_key(binding) for binding in bindings]:
            self._values.change(delete)

    def _under(self, prefix: str) -> list[Binding]:
        found = []
        for key, value in self._values.under(prefix).items():
            exchange, routing_key, queue = json.loads(key.removeprefix(_PREFIX))
            found.append(Binding(exchange, routing_key, Address(*queue), value.decode()))
        return found


def _key(binding: Binding) -> str:
    return _PREFIX + json.dumps(binding[:3])
