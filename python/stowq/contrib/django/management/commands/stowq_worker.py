"""`manage.py stowq_worker`."""

import os
from dataclasses import replace
from typing import Any

import django
from django.apps import apps
from django.conf import settings
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections
from django.utils.module_loading import autodiscover_modules

import stowq
from stowq.contrib.django import _api
from stowq.contrib.django._backend import Backend
from stowq.tasks._app import DEFAULT_GRACE
from stowq.tasks._worker.plan import Plan, Source, checked_options
from stowq.tasks._worker.worker import Worker, run_with_reload


class Command(BaseCommand):
    help = "Run the tasks of a stowq back end. SIGTERM or Ctrl-C stops it and loses no job."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--backend", default="default", help="A key of TASKS.")
        add("--processes", type=int, default=1, help="Worker processes. With 0, threads run jobs.")
        add("--concurrency", type=int, default=1, help="Jobs at once in each process.")
        add("--queues", help="Only these, in order of priority, such as high,default.")
        add("--grace", type=float, default=DEFAULT_GRACE, help="Seconds for jobs after SIGTERM.")
        add("--burst", action="store_true", help="Exit when no job is ready.")
        add("--max-jobs", type=int, help="Replace a process after so many jobs.")
        add("--max-memory", help="Replace a process that outgrows this size, such as 500MB.")
        add("--reload", action="store_true", help="Restart when Python source changes.")

    def handle(self, *args: Any, **options: Any) -> None:
        alias, listed = options["backend"], options["queues"]
        backends = _api.tasks.task_backends
        if alias not in backends or not isinstance(backends[alias], Backend):
            raise CommandError(f"TASKS[{alias!r}]['BACKEND'] is not 'stowq.contrib.django.Backend'")
        backend = backends[alias]
        names = [] if listed is None else _names(listed, backend)
        level = "INFO" if options["verbosity"] else "WARNING"
        source = Source(f"{__name__}:{load.__name__}", [alias, names], os.getcwd(), level)
        try:
            checked = checked_options(
                options["processes"],
                options["concurrency"],
                None if listed is None else list(map(backend.app._stored_name, names)),
                *(options[name] for name in ("grace", "burst", "max_jobs", "max_memory", "reload")),
            )
            if options["reload"]:
                run_with_reload(source, checked, _source_folders())
                return
            plan = Plan.load(source, checked, relays_outbox=True)
            if checked.processes:
                _close_connections()
            # A caller of `call_command` may have changed the settings, as a test runner does with
            # the databases, and a fresh interpreter would not know. So its processes are forks.
            is_fresh = vars(self).get("_called_from_command_line") and settings.SETTINGS_MODULE
            Worker(plan if is_fresh else replace(plan, source=None)).run()
        except (stowq.Error, ImportError, OSError, TypeError, ValueError) as error:
            raise CommandError(str(error)) from None


def load(alias: str, queues: list[str]) -> stowq.Tasks:
    """The supervisor and each of its processes call this."""
    if not apps.ready:
        django.setup()
    # A broken module then fails the start and not a job, and its schedules are known.
    autodiscover_modules("tasks")
    backend: Backend = _api.tasks.task_backends[alias]
    if not backend.queues:  # Any name is valid, also before its first job.
        for name in queues:
            backend.app.queue_for(name)
    return backend.app


def _source_folders() -> list[str]:
    own = [each.path for each in apps.get_app_configs() if "site-packages" not in each.path]
    return [str(getattr(settings, "BASE_DIR", os.getcwd())), *own]


def _names(listed: str, backend: Backend) -> list[str]:
    """Commas separate them, and so do spaces, except inside a name that the settings have."""
    parts = [part.strip() for part in listed.split(",")]
    return [name for part in parts for name in ([part] if part in backend.queues else part.split())]


def _close_connections() -> None:
    """The supervisor needs none, and a fork must not share one."""
    for connection in connections.all(initialized_only=True):
        connection.close()
        if close_pool := getattr(connection, "close_pool", None):
            close_pool()
