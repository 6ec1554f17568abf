"""The bus on a NATS server. docs/scaling.md lists the same differences for users."""

from rig import jetstream

DURABLE = True

_NOT_ATOMIC = "JetStream cannot store a batch all or nothing"
_NO_FENCE = "a stream cannot refuse the writers that know an old count of partitions"
UNSUPPORTED = {
    "*::an_atomic_batch_*": _NOT_ATOMIC,
    "processes::a_batch_fits_*": _NOT_ATOMIC,
    "causes::*": "JetStream knows a repeat only for a fixed time",
    "compaction::*": "JetStream drops a key's older events whether or not they were read",
    "growth::*": _NO_FENCE,
    "dedup::*_after_partitions_were_added": _NO_FENCE,
    "storing::compressed_*": "compression is a setting of the stream",
}

_BY_PARTITION = "order per key is kept by handling one event of a partition at a time"
EXEMPT = {
    "subscribers::what_the_ordering_allows_*": _BY_PARTITION,
    "subscribers::other_keys_flow_*": _BY_PARTITION,
    "subscribers::up_to_capacity_events_that_wait_*": _BY_PARTITION,
    "subscribers::a_consumer_can_take_over_*": "a retried dead letter joins the end of the line",
    "processes::a_stopped_process_is_not_*": "a lease stands in for a seat, and it runs out",
    **jetstream.slow(
        "groups::a_partition_never_has_two_owners_*",
        "groups::members_that_come_and_go_quickly_*",
        "processes::owners_that_keep_dying_*",
        "processes::members_killed_at_random_*",
        "poison::an_event_that_*",
        "poison::poison_events_that_need_each_other_*",
    ),
}


def fresh(request):
    return jetstream.fresh_url(request, f"?ack_wait={jetstream.ACK_WAIT}")
