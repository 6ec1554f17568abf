"""`manage.py stowq_worker`."""

from __future__ import annotations

from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections
from django.utils.module_loading import autodiscover_modules

import stowq
from stowq.contrib.django import _api
from stowq.contrib.django._backend import Backend
from stowq.tasks._app import DEFAULT_GRACE
from stowq.tasks._worker.log import log_to_stderr


class Command(BaseCommand):
    help = "Run the tasks of a stowq back end. SIGTERM or Ctrl-C stops it and loses no job."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--backend", default="default", help="A key of TASKS.")
        add("--processes", type=int, default=1, help="Worker processes.")
        add("--concurrency", type=int, default=1, help="Jobs at once in each process.")
        add("--queues", help="Only these, in order of priority, such as high,default.")
        add("--grace", type=float, default=DEFAULT_GRACE, help="Seconds for jobs after SIGTERM.")
        add("--burst", action="store_true", help="Exit when no job is ready.")

    def handle(self, *args: Any, **options: Any) -> None:
        alias, listed = options["backend"], options["queues"]
        backends = _api.tasks.task_backends
        if alias not in backends or not isinstance(backends[alias], Backend):
            raise CommandError(f"TASKS[{alias!r}]['BACKEND'] is not 'stowq.contrib.django.Backend'")
        # A broken module then fails the start and not a job, and its schedules are known.
        autodiscover_modules("tasks")
        log_to_stderr("INFO" if options["verbosity"] else "WARNING")
        _close_before_forking()
        try:
            queues = None if listed is None else _names(listed, backends[alias])
            if not backends[alias].queues:  # any name is valid, also before its first job
                for name in queues or ():
                    backends[alias].app.queue_for(name)
            backends[alias].app.worker(
                processes=options["processes"],
                concurrency=options["concurrency"],
                queues=queues,
                grace=options["grace"],
                burst=options["burst"],
            ).run()
        except (stowq.Error, OSError, TypeError, ValueError) as error:
            raise CommandError(str(error)) from None


def _names(listed: str, backend: Backend) -> list[str]:
    """Commas separate them, and so do spaces, except inside a name that the settings have."""
    parts = [part.strip() for part in listed.split(",")]
    return [name for part in parts for name in ([part] if part in backend.queues else part.split())]


def _close_before_forking() -> None:
    for connection in connections.all(initialized_only=True):
        connection.close()
        if close_pool := getattr(connection, "close_pool", None):
            close_pool()
