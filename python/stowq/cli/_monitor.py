"""`stowq stats` and `stowq ui`."""

from __future__ import annotations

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

from stowq._admin.stats import GroupStats, RateMeter, Rates, group_stats, totals
from stowq._admin.store import Store, label, skipping_stalled
from stowq._errors import Stalled, missing_extra
from stowq._os.descriptors import raise_limit
from stowq._os.fork import load
from stowq.cli._parameters import (
    as_duration,
    group_option,
    json_option,
    location_argument,
    queue_option,
)
from stowq.cli._terminal import (
    PROBLEM_FOUND,
    Figure,
    cell,
    counted,
    duration_text,
    looking,
    note,
    print_json,
    rows_table,
    safe,
    say,
    size_text,
)

_SHORTEST_INTERVAL = 0.05
_DEFAULT_PORT = 8765
_SHUTDOWN_SECONDS = 3


@dataclass(frozen=True)
class _Thresholds:
    dead: int
    depth: int | None
    age: float | None

    def problems(self, each: GroupStats) -> Iterator[str]:
        stats, where = each.stats, label(each.queue, each.group)
        if stats.dead > self.dead:
            yield f"{where}: {counted(stats.dead, 'dead letter')}, more than {self.dead:,}"
        if self.depth is not None and stats.ready > self.depth:
            yield f"{where}: {counted(stats.ready, 'message')} ready, more than {self.depth:,}"
        if self.age is not None and (stats.oldest_age or 0) > self.age:
            waited, allowed = duration_text(stats.oldest_age), duration_text(self.age)
            yield f"{where}: the oldest message has waited {waited}, more than {allowed}"


@click.command(
    epilog="""\b
Examples:
  stowq stats data/jobs
  stowq stats data/jobs --watch
  stowq stats data/jobs --check --max-depth 10000 --max-age 15m || page-somebody"""
)
@location_argument
@json_option
@click.option("--watch", "-w", is_flag=True, help="Repeat, with rates and the time to drain.")
@click.option(
    "--interval", default="1s", metavar="DURATION", callback=as_duration, help="Between repeats."
)
@click.option("--check", is_flag=True, help="Exit with 3 at a threshold or a stall.")
@click.option("--max-dead", type=click.IntRange(0), metavar="N", help="Dead letters. [default: 0]")
@click.option("--max-depth", type=click.IntRange(0), metavar="N", help="Ready messages.")
@click.option(
    "--max-age", metavar="DURATION", callback=as_duration, help="The oldest ready message's wait."
)
@queue_option
@group_option
def stats(
    location: str,
    as_json: bool,
    watch: bool,
    interval: float,
    check: bool,
    max_dead: int | None,
    max_depth: int | None,
    max_age: float | None,
    queue_name: str | None,
    group_name: str | None,
) -> None:
    """Show each group's counts. Lag is all that it has yet to settle.

    Any threshold implies --check.
    """
    check = check or any(limit is not None for limit in (max_dead, max_depth, max_age))
    if check and watch:
        raise click.UsageError("--check runs once, so it cannot go with --watch")
    with looking() as on_problem, Store(location) as store:
        if watch:
            _watch(store, queue_name, group_name, max(interval, _SHORTEST_INTERVAL), as_json)
        counts, stalls = _read(store, queue_name, group_name)
        thresholds = _Thresholds(max_dead or 0, max_depth, max_age)
        problems = stalls + [problem for each in counts for problem in thresholds.problems(each)]
        if as_json:
            verdict = {"ok": not problems, "problems": problems} if check else {}
            print_json(_report(store, counts, stalls) | verdict)
        elif check:
            say("\n".join(f"FAIL {safe(problem)}" for problem in problems) or "OK")
        elif counts or not stalls:
            click.echo(_table(store, [_row(store, each, {}) for each in counts]))
        if check and problems:
            raise click.exceptions.Exit(PROBLEM_FOUND)
        for stall in stalls:
            on_problem(stall)


def _read(
    store: Store, queue_name: str | None, group_name: str | None
) -> tuple[list[GroupStats], list[str]]:
    """The counts, and the error of each queue that is left out because it is stalled."""
    counts: list[GroupStats] = []
    stalls: dict[str, Stalled] = {}
    # `Stalled` gets out only after `stalls` has it, if no other queue has the group.
    with skipping_stalled(stalls.__setitem__), suppress(Stalled):
        counts = group_stats(store, queue_name, group_name)
    return counts, list(map(str, stalls.values()))


def _watch(
    store: Store, queue_name: str | None, group_name: str | None, interval: float, as_json: bool
) -> None:
    meter = RateMeter()
    while True:
        store.refresh()
        counts, stalls = _read(store, queue_name, group_name)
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
                "\n".join([f"{safe(store.shown)}  {cell(now)}", *lines, *map(safe, stalls), ""])
            )
        time.sleep(interval)


def _report(store: Store, counts: Sequence[GroupStats], stalls: list[str]) -> dict[str, Any]:
    report = {"location": store.shown, "kind": store.kind, **totals(counts)}
    report["groups"] = [each.fields() for each in counts]
    return report | ({"stalled": stalls} if stalls else {})


def _table(store: Store, rows: Sequence[dict[str, object]]) -> str:
    return rows_table(rows) if rows else f"There is no {store.noun} yet."


def _row(store: Store, each: GroupStats, rates: dict[str, object]) -> dict[str, object]:
    stats = each.stats
    name, _, partition = each.queue.partition("/")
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
        **(rates or {"disk": size_text(stats.disk_bytes)}),
        "state": "paused" if stats.paused else "",
    }


def _rate_cells(rates: Rates | None) -> dict[str, object]:
    if rates is None:
        return dict.fromkeys(("in/s", "out/s", "drains in"), Figure("-"))
    return {
        "in/s": Figure(f"{rates.enqueue_rate:.1f}"),
        "out/s": Figure(f"{rates.ack_rate:.1f}"),
        "drains in": Figure("never")
        if rates.time_to_drain is None
        else duration_text(rates.time_to_drain),
    }


@click.command(
    epilog="""\b
Examples:
  stowq ui data/jobs
  STOWQ_METRICS_TOKEN=$(cat scrape-token) stowq ui data/tasks --port 9400"""
)
@location_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help=f"[default: {_DEFAULT_PORT}, or a free one if that is taken]",
)
def ui(location: str, host: str, port: int | None) -> None:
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
    app = create_app(location, token=token, metrics_token=metrics_token)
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
