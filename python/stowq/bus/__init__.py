"""Topics, consumer groups and channels, in memory or durable."""

from stowq.bus._bus import Bus
from stowq.bus._channel import Channel
from stowq.bus._event import DeadEvent, Event, Events, Receipt
from stowq.bus._groups.consumer import Consumer
from stowq.bus._groups.members import TopicPartition
from stowq.bus._listeners import DomainEvents
from stowq.bus._monitor import (
    GroupStats,
    Monitor,
    PartitionStats,
    SlowConsumer,
    TopicStats,
    Watermark,
)
from stowq.bus._options import Backpressure, Retention, TopicOptions
from stowq.bus._routing import fnv1a, murmur2
from stowq.bus._topic import Topic

__all__ = [
    "Backpressure",
    "Bus",
    "Channel",
    "Consumer",
    "DeadEvent",
    "DomainEvents",
    "Event",
    "Events",
    "GroupStats",
    "Monitor",
    "PartitionStats",
    "Receipt",
    "Retention",
    "SlowConsumer",
    "Topic",
    "TopicOptions",
    "TopicPartition",
    "TopicStats",
    "Watermark",
    "fnv1a",
    "murmur2",
]
