"""What decides a group's next message: tenants, their limits, and the end of the stream."""

from dataclasses import asdict, dataclass
from typing import Any

from stowq._admin.store import Group, Store
from stowq._errors import Unsupported
from stowq._native import Item
from stowq._queue.queue import Queue

_PERIODS: dict[float, str] = {1: "s", 60: "m", 3600: "h", 86_400: "d"}
_IN_ORDER = {"bus": "a topic", "streams": "a stream"}


@dataclass(frozen=True)
class TenantLimits:
    """As `Queue.limit_tenants` takes them."""

    rate: str | None
    concurrency: int | None


def tenant_limits(group: Group) -> TenantLimits:
    """The limits that apply to each of the group's tenants."""
    if not isinstance(queue := group.queue, Queue):
        return TenantLimits(None, None)  # Only a directory has tenants.
    rate, concurrency = queue._inner.tenant_limits(group.name)
    if rate is None:
        return TenantLimits(None, concurrency)
    count, seconds = rate
    period = _PERIODS.get(seconds) or f"{seconds:f}".rstrip("0").rstrip(".") + "s"
    return TenantLimits(f"{count}/{period}", concurrency)


def tenants(group: Group) -> list[dict[str, Any]]:
    """The counts of each tenant with an unsettled message, the largest backlog first."""
    counts = sorted(
        group.queue.tenants(group.name).items(),
        key=lambda pair: (-(pair[1].ready + pair[1].delayed + pair[1].in_flight), pair[0] or ""),
    )
    return [{"tenant": name, **asdict(stats)} for name, stats in counts]


def check_has_tenants(store: Store) -> None:
    """Refuse a place whose messages can have no tenant."""
    if noun := _IN_ORDER.get(store.owner):
        raise Unsupported(f"{noun} has no tenants, since it is read in order: use a queue")


def check_item(store: Store, item: Item[Any]) -> None:
    """Refuse what would take a topic's or a stream's messages out of their order."""
    is_selected = item.priority or item.tenant is not None or item.expires is not None
    if is_selected and (noun := _IN_ORDER.get(store.owner)):
        raise ValueError(
            f"{noun} takes no priority, tenant or expires, since each group gets all of it in order"
        )


def check_may_complete(store: Store) -> None:
    """Refuse a queue whose readers and writers count on it having no end."""
    if store.owner != "queue":
        raise Unsupported(
            f"only a plain queue can be completed, and {store.shown} belongs to an application's "
            f"{store.owner}: `stowq pause` stops its deliveries"
        )
