"""What follows the making of a dead letter, by a subscriber or by a consumer."""

import logging
from itertools import islice
from operator import attrgetter
from typing import Any

from stowq.bus._groups.member import Member

log = logging.getLogger("stowq.bus")


def limit_dead(member: Member[Any]) -> None:
    """Each partition keeps to `max_dead` by itself. This keeps their sum to it."""
    partitions, group = member.topic.partitions, member.group
    limit = partitions[0].limits.max_dead
    if limit is None or len(partitions) == 1:
        return
    while sum(partition.progress(group).dead for partition in partitions) > limit:
        firsts = [dead for each in partitions for dead in islice(each.dead_letters(group), 1)]
        if oldest := min(firsts, key=attrgetter("timestamp"), default=None):
            log.warning("%r is dropped: group %r has over %d dead letters", oldest, group, limit)
            partitions[oldest.partition].drop_dead(group, [oldest.offset])
