"""Jobs that have a name of the caller's, or wait for other jobs.

Such a job is first a few records, which `layout` lists. `submit` makes them, `conditions` decides
when the job may run, and `relay` moves it to its queue as the outbox's rows are moved. Each step
is one write, and anyone may repeat it, so `sweep` finishes what a crash has cut short.
"""
