"""Tasks on a NATS server. docs/scaling.md lists the same differences for users."""

from contextlib import nullcontext

from rig import jetstream

UNSUPPORTED = {
    "keys::*": "later messages overtake one that waits for a retry",
    "limits::tenants_*": "a consumer cannot pass over one tenant's messages",
}
EXEMPT = {
    "timeouts::a_task_that_holds_the_gil_*": "only its own process can record the timeout",
    **jetstream.slow(
        "failures::a_crash_never_takes_*",
        "worker::every_job_of_a_backlog_*",
        "commands::jobs_are_shown_*",
    ),
}


def fresh(request):
    options = f"?ack_wait={jetstream.ACK_WAIT}"
    if request.path.stem == "test_thumbnails":
        cluster = jetstream.shared(request.config, jetstream.Cluster)
        return nullcontext(f"{cluster.url}/{jetstream.new_name()}{options}")
    return jetstream.fresh_url(request, options)
