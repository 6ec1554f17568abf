"""`stowq worker`."""

import os
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from stowq.cli import _parameters as params
from stowq.tasks import Tasks, WorkerFailed
from stowq.tasks._app import DEFAULT_GRACE
from stowq.tasks._worker.plan import Plan, Source, checked_options
from stowq.tasks._worker.worker import Worker, run_with_reload

_LEVELS = ("debug", "info", "warning", "error")
_positive_option = partial(params.number_option, type=click.IntRange(1))


@click.command(
    epilog=params.examples(
        "stowq worker shop.jobs:app",
        "stowq worker shop.jobs:app --processes 4 --concurrency 8 --queues high,default",
        "stowq worker shop.jobs:app --max-jobs 1000 --max-memory 500MB",
        "stowq worker src/shop/jobs.py:app --burst",
    ),
    context_settings={"show_default": True},
)
@click.argument("application", metavar="MODULE:APP")
@params.number_option(
    "--processes",
    "-p",
    default=1,
    help="Worker processes. With 0, jobs run in threads of this one.",
)
@_positive_option("--concurrency", "-c", default=1, help="Jobs at once in each process.")
@click.option(
    "--queues",
    "-q",
    metavar="A,B",
    multiple=True,
    help="Only these, in order of priority.  [default: all, in turn]",
)
@params.duration_option(
    "--grace",
    default=str(DEFAULT_GRACE),
    metavar="SECONDS",
    help="How long running jobs have after SIGTERM.",
)
@click.option("--burst", is_flag=True, help="Exit when no job is ready.")
@_positive_option("--max-jobs", help="Replace a process after so many jobs.")
@click.option("--max-memory", metavar="SIZE", help="Replace a process that outgrows, say, 500MB.")
@click.option("--reload", is_flag=True, help="Restart when Python source changes.")
@click.option(
    "--log-level",
    default="info",
    type=click.Choice(_LEVELS, case_sensitive=False),
    help="At 'warning', only failures are logged.",
)
def worker(
    application: str, queues: tuple[str, ...], reload: bool, log_level: str, **others: Any
) -> None:
    """Run the tasks of APP, a stowq.Tasks in MODULE.

    SIGTERM or Ctrl-C stops it: it takes no more jobs, waits for the running ones, and gives back
    those that outlast --grace at no cost in attempts. A second signal does so at once.
    """
    names = [name.strip() for listed in queues for name in listed.split(",") if name.strip()]
    try:
        options = checked_options(queues=names if queues else None, reload=reload, **others)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    folder, module, attribute = _locate(application)
    sys.path.insert(0, folder)
    arguments = [application, folder, module, attribute]
    source = Source(f"{__name__}:{load.__name__}", arguments, os.getcwd(), log_level.upper())
    try:
        if reload:
            run_with_reload(source, options, [folder, *_package_folders(module)])
        else:
            Worker(Plan.load(source, options, relays_outbox=True)).run()
    except WorkerFailed as error:
        raise click.ClickException(str(error).rstrip()) from None


def _locate(application: str) -> tuple[str, str, str]:
    """The folder to put on Python's path, the module's name, and the attribute's."""
    drive = os.path.splitdrive(application)[0] if os.path.isabs(application) else ""
    name, _, attribute = application.removeprefix(drive).partition(":")
    name, folder = drive + name, os.getcwd()
    if name.endswith(".py") or os.path.dirname(name):
        path = Path(name.removesuffix(".py")).absolute()
        if path.is_relative_to(folder):
            name = ".".join(path.relative_to(folder).parts)
        else:
            folder, name = str(path.parent), path.name
    if not name or name.startswith("."):
        raise click.UsageError(f"{application!r} is not MODULE:APP, such as shop.jobs:app")
    return folder, name, attribute


def _package_folders(module: str) -> list[str]:
    """Where the source is, if it is installed from elsewhere. This imports none of it."""
    spec = find_spec(module.partition(".")[0])
    if spec and spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [os.path.dirname(spec.origin)] if spec and spec.origin and spec.has_location else []


def load(application: str, folder: str, name: str, attribute: str) -> Tasks:
    """The supervisor and each of its processes call this."""
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise WorkerFailed(
            f"there is no module {name!r} in {folder} or on Python's path: set PYTHONPATH, or give "
            "its file, such as src/shop/jobs.py:app"
        ) from None
    apps = {key: value for key, value in vars(module).items() if isinstance(value, Tasks)}
    if not attribute and len(set(apps.values())) == 1:
        return next(iter(apps.values()))
    found: object = module
    for part in attribute.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, Tasks):
        choices = " or ".join(f"{name}:{key}" for key in apps)
        advice = f"try {choices}" if apps else f"{name} defines none"
        raise WorkerFailed(f"{application} is not a stowq.Tasks: {advice}")
    return found
