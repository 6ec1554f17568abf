"""The worker: a supervisor, and the processes that it starts to run jobs.

The supervisor runs no task and no hook, so it can always keep time and replace a process. Within
a process, `executor` takes each job from `intake` and runs it through `attempts`.
"""
