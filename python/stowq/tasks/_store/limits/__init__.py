"""A directory's limits on tasks. `gate` asks `limits` before it claims a job of a limited task.

The counts are in run/limits/, where TASK is a digest of a task's name:

TASK.line             the lock under which its counts change, and the queues that wait for a start
TASK.5-per-1s         the times of its last starts
TASK.round-QUEUE-P    the tenants that have had their start in this round, at the priority P
TASK.slot-N           locked by each running job, for `concurrency`
TASK.tenant-slot-N    the same for `tenant_concurrency`, and TASK.tenants says whose each one is
starts.sqlite3        the starts of all tenants that still count against a rate
"""
