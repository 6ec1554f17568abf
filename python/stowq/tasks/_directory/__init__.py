"""The tasks' storage in a directory.

tasks.json         the format version, and the secret that signs job ids
queues/NAME/       one queue each
results.sqlite3    how jobs ended
marks.sqlite3      cron marks, and the positions of jobs that were named before they were stored
run/               locks, FIFOs and reserved space, which mean nothing once every process has gone
"""
