"""The two implementations of the format, and ways to compare what they find in a directory."""

from dataclasses import asdict

import stowq
import stowq.pure
from rig.directories import at_one_instant

IMPLEMENTATIONS = {"rust": stowq.Queue, "pure": stowq.pure.Queue}


def copy(source, destination):
    """Of an open queue, this is what killing its process would leave."""
    destination.mkdir()
    for name, data in at_one_instant(source).items():
        (destination / name).write_bytes(data)
    return destination


def fields(record):
    """All that a record stores."""
    return {
        "position": record.position,
        "codec": record.codec,
        "raw": record.raw,
        "key": record.key,
        "headers": record.headers,
        "timestamp": record.timestamp,
        "due": record.due,
        "dedup_id": record.dedup_id,
        "priority": record.priority,
        "tenant": record.tenant,
        "expires": record.expires,
    }


def totals(queue, group="default"):
    """The counts that depend on neither the clock nor prepared space."""
    stats = asdict(queue.stats(group))
    del stats["oldest_age"], stats["disk_bytes"], stats["floor"], stats["next"], stats["tip"]
    return stats


def places(queue, group="default"):
    stats = queue.stats(group)
    return stats.floor, stats.next, stats.tip


def tenant_counts(queue, group="default"):
    return {name: (it.ready, it.delayed, it.in_flight) for name, it in queue.tenants(group).items()}


def deliveries(reader, field="value"):
    """Ack all that is ready, one at a time. Damage gives the list of its positions."""
    found = []
    while True:
        try:
            if (message := reader.try_recv()) is None:
                return found
        except stowq.Corrupt as damage:
            if not damage.positions:
                raise
            found.append(list(damage.positions))
        else:
            found.append((getattr(message, field), message.attempt))
            message.ack()


def damage(path):
    return stowq._native.verify(str(path))["damage"]
