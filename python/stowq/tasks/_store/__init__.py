"""Where jobs are kept. `jobs.JobStore` is what the rest of the package uses, on any back end.

The back end for a directory, from `directory` down, has this layout:

tasks.json         the format version, and the secret that signs job ids
queues/NAME/       one queue each
results.sqlite3    how jobs ended
marks.sqlite3      cron marks, and the positions of jobs that were named before they were stored
jobs.sqlite3       the records of workflows, names, steps and schedules, once there are any
run/               locks, wake-ups, workers, reserved space and the index, none of which need last
"""
