"""`stowq forward`."""

from __future__ import annotations

import signal

import click

from stowq._admin.forward.pump import Pump
from stowq._admin.forward.sources import OWN_GROUP
from stowq.cli._parameters import json_option, location_argument, queue_option
from stowq.cli._terminal import PROBLEM_FOUND, note, report


@click.command(
    epilog="""\b
Examples:
  stowq forward data/jobs nats://host:4222/jobs --burst
  stowq forward data/bus nats://host:4222/bus --topic orders
  stowq forward data/readings kafka://host:9092/readings"""
)
@location_argument
@click.argument("url")
@queue_option
@click.option(
    "--group",
    "-g",
    metavar="NAME",
    help=f'The group to drain: by default a queue\'s "default", or a topic\'s "{OWN_GROUP}".',
)
@click.option("--burst", is_flag=True, help="End when nothing is ready, instead of waiting.")
@json_option
def forward(
    location: str, url: str, queue_name: str | None, group: str | None, burst: bool, as_json: bool
) -> None:
    """Drain a queue, topics or a stream to NATS or Kafka, with keys, headers, times and key order.

    A message is acked here once the broker has confirmed it. An outage is waited out, however
    long. Only what the broker can never take, such as a message too large, becomes a dead letter.
    """
    pump = Pump(note)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: pump.stop())
    pump.run(location, url, queue_name, group, burst)
    done, dead = pump.totals.forwarded, pump.totals.dead
    text = f"Forwarded {done:,}." + (f" {dead:,} became dead letters." if dead else "")
    report(as_json, text, forwarded=done, dead=dead)
    if dead:
        raise click.exceptions.Exit(PROBLEM_FOUND)
