"""The `stowq` command. Each subcommand's module is imported only when it is run."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

import click
from click.shell_completion import CompletionItem

import stowq
from stowq._os.fork import load
from stowq._os.pipes import discard_stdout
from stowq.cli._terminal import INTERRUPTED, safe

__all__ = ["main"]


class _Command(NamedTuple):
    module: str
    summary: str


# A command is the attribute of its own name in its module, with "_" added to a keyword.
_SECTIONS = {
    "Messages": {
        "put": _Command("_put", "Store values, or the lines of standard input."),
        "get": _Command("_get", "Print messages, and ack them."),
        "export": _Command("_transfer", "Write messages as JSON Lines."),
        "import": _Command("_transfer", "Store the messages of an export, all or none."),
    },
    "Look": {
        "stats": _Command("_monitor", "Show counts, watch rates, or check thresholds."),
        "peek": _Command("_browse", "Show waiting or held messages without taking them."),
        "tail": _Command("_browse", "Show the newest messages, and follow new ones."),
        "ui": _Command("_monitor", "Serve the dashboard and Prometheus metrics."),
    },
    "Manage": {
        "dead": _Command("_dead", "List, show, retry, edit and drop dead letters."),
        "job": _Command("_control", "Show, retry or cancel a job by its id."),
        "cancel": _Command("_control", "Settle waiting messages undelivered."),
        "pause": _Command("_control", "Stop deliveries."),
        "resume": _Command("_control", "Start deliveries again."),
        "seek": _Command("_control", "Move a group to a position or a time."),
        "configure": _Command("_configure", "Show or change the stored options."),
    },
    "Protect": {
        "verify": _Command("_protect", "Read everything, and name any damage."),
        "repair": _Command("_protect", "Save what can be saved from a damaged directory."),
        "backup": _Command("_protect", "Copy a directory while it is in use."),
    },
    "Run": {
        "worker": _Command("_worker", "Run an application's tasks."),
        "serve": _Command("_serve", "Serve streams over HTTP."),
        "forward": _Command("_transfer", "Drain a queue or topic to NATS or Kafka."),
    },
}
_COMMANDS = {name: entry for section in _SECTIONS.values() for name, entry in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = load(f"{__name__}.{_COMMANDS[cmd_name].module}")
        command: click.Command = getattr(module, "import_" if cmd_name == "import" else cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(n.ljust(width), e.summary) for n, e in section.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        commands = [
            CompletionItem(name, help=entry.summary)
            for name, entry in _COMMANDS.items()
            if name.startswith(incomplete)
        ]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
            return result
        except BrokenPipeError:
            discard_stdout()
            ctx.exit()
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except click.ClickException as error:
            if type(error) is not click.exceptions.NoArgsIsHelpError:
                raise _with_safe_message(error) from None
            raise
        except (stowq.Error, OSError, ImportError, TypeError, ValueError) as error:
            if os.environ.get("STOWQ_TRACEBACK"):
                raise
            raise click.ClickException(safe(_explain(error))) from None


def _with_safe_message(error: click.ClickException) -> click.ClickException:
    vars(error)["message"] = safe(error.message, multiline=True)
    return error


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


@click.group(
    "stowq",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
Examples:
  stowq put data/jobs hello        stowq stats data/jobs --watch
  stowq dead list data/jobs        stowq ui data/jobs

\b
Exit codes: 0 done, 1 failed, 2 wrong usage, 3 a check found a problem, 130 interrupted.
Completion: eval "$(_STOWQ_COMPLETE=bash_source stowq)", or zsh_source, or fish_source.""",
)
@click.version_option(stowq.__version__, message="stowq %(version)s")
def main() -> None:
    """Inspect and manage a queue, bus, tasks or streams directory, beside live workers."""
