"""`stowq stats` and `stowq ui`."""

import errno
import ipaddress
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

import click

from stowq._admin.stats import (
    GroupStats,
    RateMeter,
    Rates,
    counts_by_task,
    group_stats,
    totals,
    worker_counts,
)
from stowq._admin.store import Store, label, skipping_stalled
from stowq._admin.text import Figure, cell, counted, duration_text, size_text, visible
from stowq._errors import Error, Stalled, Unsupported, missing_extra
from stowq._os.descriptors import raise_limit
from stowq._os.fork import load
from stowq.cli import _parameters as params
from stowq.cli._parameters import Scope
from stowq.cli._terminal import PROBLEM_FOUND, looking, note, print_json, rows_table, say

_SHORTEST_INTERVAL = 0.05
_DEFAULT_PORT = 8765
_SHUTDOWN_SECONDS = 3


@dataclass(frozen=True)
class _Thresholds:
    max_dead: int | None
    max_depth: int | None
    max_age: float | None
    min_workers: int | None

    def problems(self, each: GroupStats) -> Iterator[str]:
        stats, where = each.stats, label(*each.key)
        if stats.dead > (max_dead := self.max_dead or 0):
            yield f"{where}: {counted(stats.dead, 'dead letter')}, more than {max_dead:,}"
        if self.max_depth is not None and stats.ready > self.max_depth:
            yield f"{where}: {counted(stats.ready, 'message')} ready, more than {self.max_depth:,}"
        if self.max_age is not None and (stats.oldest_age or 0) > self.max_age:
            waited, allowed = duration_text(stats.oldest_age), duration_text(self.max_age)
            yield f"{where}: the oldest message has waited {waited}, more than {allowed}"

    def lack_of_workers(self, scope: Scope) -> list[str]:
        if self.min_workers is None:
            return []
        if scope.store.kind != "tasks":
            raise Unsupported(
                f"--min-workers counts the workers of tasks, and {scope.store.shown} has no jobs"
            )
        if (live := worker_counts(scope.store)[scope.queue_name]) >= self.min_workers:
            return []
        where = f"{scope.queue_name}: " if scope.queue_name else ""
        return [f"{where}{counted(live, 'live worker')}, fewer than {self.min_workers:,}"]


@params.dir_command(
    "stowq stats data/jobs",
    "stowq stats data/jobs --watch",
    "stowq stats data/jobs --check --max-depth 10000 --max-age 15m || page-somebody",
    "stowq stats data/tasks --check --min-workers 1",
)
@params.json_option
@click.option("--watch", "-w", is_flag=True, help="Repeat, with rates and the time to drain.")
@params.duration_option("--interval", default="1s", help="Between repeats.")
@click.option("--check", is_flag=True, help="Exit with 3 at a threshold or a stall.")
@params.number_option("--max-dead", help="Dead letters. [default: 0]")
@params.number_option("--max-depth", help="Ready messages.")
@params.duration_option("--max-age", help="The oldest ready message's wait.")
@params.number_option("--min-workers", help="Live worker processes, or those of --queue.")
@params.gathered("thresholds", _Thresholds)
@params.scope_options
def stats(
    scope: Scope, thresholds: _Thresholds, as_json: bool, watch: bool, interval: float, check: bool
) -> None:
    """Show each group's counts. Lag is all that it has yet to settle.

    Floor is its lowest unsettled position, next its lowest never delivered, and tip the next to
    be issued. Any threshold implies --check.
    """
    check = check or thresholds != _Thresholds(None, None, None, None)
    if check and watch:
        raise click.UsageError("--check runs once, so it cannot go with --watch")
    with looking() as on_problem, scope as store:
        if watch:
            _watch(scope, max(interval, _SHORTEST_INTERVAL), as_json)
        counts, stalls = _read(scope)
        problems = list(map(str, stalls))
        problems += [problem for each in counts for problem in thresholds.problems(each)]
        problems += thresholds.lack_of_workers(scope)
        if as_json:
            verdict = {"ok": not problems, "problems": problems} if check else {}
            tasks = {"tasks": _by_task(store, counts)} if store.kind == "broker" else {}
            print_json(_report(store, counts, stalls) | tasks | verdict)
        elif check:
            say("\n".join(f"FAIL {visible(problem)}" for problem in problems) or "OK")
        elif counts or not stalls:
            click.echo(_table(store, [_row(store, each, {}) for each in counts]))
            if store.kind == "broker" and (by_task := _by_task(store, counts)):
                rows = [{k.replace("_", " "): v for k, v in each.items()} for each in by_task]
                click.echo(f"\n{rows_table(rows)}")
        if check and problems:
            raise click.exceptions.Exit(PROBLEM_FOUND)
        for stall in stalls:
            on_problem(stall)


def _read(scope: Scope) -> tuple[list[GroupStats], list[Error]]:
    """The counts, and the error of each queue that is left out, being stalled or missing."""
    counts: list[GroupStats] = []
    stalls: dict[str, Error] = {}
    # `Stalled` gets out only after `stalls` has it, if no other queue has the group.
    with skipping_stalled(stalls.__setitem__), suppress(Stalled):
        counts = group_stats(scope.store, scope.queue_name, scope.group_name)
    return counts, list(stalls.values())


def _by_task(store: Store, counts: Sequence[GroupStats]) -> list[dict[str, object]]:
    with skipping_stalled(lambda name, error: None):
        return [{"task": task, **each} for task, each in counts_by_task(store, counts).items()]


def _watch(scope: Scope, interval: float, as_json: bool) -> None:
    store, meter = scope.store, RateMeter()
    while True:
        store.refresh()
        counts, stalls = _read(scope)
        pairs, now = [(each, meter.update(each)) for each in counts], datetime.now(UTC)
        if as_json:
            groups = [each.fields() | (asdict(rates) if rates else {}) for each, rates in pairs]
            print_json({"time": now} | _report(store, counts, stalls) | {"groups": groups})
        else:
            rows = [_row(store, each, _rate_cells(rates)) for each, rates in pairs]
            lines = [_table(store, rows)] if rows or not stalls else []
            if sys.stdout.isatty():
                click.clear()
            click.echo(
                "\n".join(
                    [
                        f"{visible(store.shown)}  {cell(now)}",
                        *lines,
                        *(visible(str(e)) for e in stalls),
                        "",
                    ]
                )
            )
        time.sleep(interval)


def _report(store: Store, counts: Sequence[GroupStats], stalls: list[Error]) -> dict[str, Any]:
    report = {"location": store.shown, "kind": store.kind, **totals(counts)}
    if store.kind == "tasks":
        report["workers"] = worker_counts(store)[None]
    report["groups"] = [each.fields() for each in counts]
    for error in stalls:
        report.setdefault("stalled" if isinstance(error, Stalled) else "missing", []).append(
            str(error)
        )
    return report


def _table(store: Store, rows: Sequence[dict[str, object]]) -> str:
    if rows and store.kind == "tasks":
        workers = worker_counts(store)
        rows = [row | {"workers": workers[str(row["queue"])]} for row in rows]
    return rows_table(rows) if rows else f"There is no {store.noun} yet."


def _row(store: Store, each: GroupStats, rates: dict[str, object]) -> dict[str, object]:
    stats = each.stats
    name, _, partition = each.queue.partition("/")
    positions = {"floor": stats.floor, "next": stats.next, "tip": stats.tip}
    states = {"paused": stats.paused, "complete": each.completed}
    return {
        store.noun: name,
        "partition": partition and Figure(partition),
        "group": each.group or "-",
        "ready": stats.ready,
        "delayed": stats.delayed,
        "in flight": stats.in_flight,
        "dead": stats.dead,
        "dropped": stats.dropped,
        "lag": each.lag,
        "oldest": duration_text(stats.oldest_age),
        "expired": stats.expired,
        **(rates or {**positions, "disk": size_text(stats.disk_bytes)}),
        "state": ", ".join(state for state, holds in states.items() if holds),
    }


def _rate_cells(rates: Rates | None) -> dict[str, object]:
    if rates is None:
        return dict.fromkeys(("in/s", "out/s", "drains in"), Figure("-"))
    left = rates.time_to_drain
    return {
        "in/s": Figure(f"{rates.enqueue_rate:.1f}"),
        "out/s": Figure(f"{rates.ack_rate:.1f}"),
        "drains in": Figure("never") if left is None else duration_text(left),
    }


@params.dir_command(
    "stowq ui data/jobs", "STOWQ_METRICS_TOKEN=$(cat scrape-token) stowq ui data/tasks --port 9400"
)
@params.host_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help=f"[default: {_DEFAULT_PORT}, or a free one if that is taken]",
)
@click.option("--read-only", is_flag=True, help="Show everything, and refuse every change.")
def ui(location: str, host: str, port: int | None, read_only: bool) -> None:
    """Serve the dashboard and /metrics, and print a link that carries the token.

    The token is STOWQ_UI_TOKEN, or a new one at each start. STOWQ_METRICS_TOKEN, if set, is good
    for /metrics alone.
    """
    create_app = load("stowq.ui").create_app
    try:
        uvicorn = load("uvicorn")
    except ModuleNotFoundError as error:
        raise missing_extra("ui", "the dashboard") from error

    # An unset shell variable must not come to mean every address.
    if not host.strip():
        raise click.BadParameter("it is empty", param_hint="--host")
    token = os.environ.get("STOWQ_UI_TOKEN") or secrets.token_urlsafe(24)
    metrics_token = os.environ.get("STOWQ_METRICS_TOKEN") or None
    raise_limit()
    app = create_app(location, token=token, metrics_token=metrics_token, read_only=read_only)
    with _listener(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            note("Warning: other machines can reach this, and the token travels unencrypted.")
        name = f"[{host}]" if ":" in host else host
        say(f"http://{name}:{port}/#token={quote(token, safe='')}")
        note("Open this link. Ctrl-C stops the dashboard.")
        config = uvicorn.Config(
            app, log_level="warning", ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        uvicorn.Server(config).run([listener])


def _listener(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, _DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listener(host, 0)
        raise
