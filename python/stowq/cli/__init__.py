"""The `stowq` command. Each subcommand's module is imported only when it is run."""

import os
import sys
from typing import Any

import click
from click.shell_completion import CompletionItem

import stowq
from stowq._admin.text import LAYOUT, visible
from stowq._os.fork import load
from stowq._os.pipes import discard_stdout, is_broken_pipe, use_utf8
from stowq.cli._terminal import INTERRUPTED

__all__ = ["main"]


# Each command's module, where it has its own name (or "import_"), and its summary.
_SECTIONS = {
    "Messages": {
        "put": ("_put", "Store values, or the lines of standard input."),
        "get": ("_get", "Print messages, and ack them."),
        "export": ("_transfer", "Write messages as JSON Lines."),
        "import": ("_transfer", "Store the messages of an export, all or none."),
    },
    "Look": {
        "stats": ("_monitor", "Show counts, watch rates, or check thresholds."),
        "peek": ("_browse", "Show waiting or held messages without taking them."),
        "tail": ("_browse", "Show the newest messages, and follow new ones."),
        "tenants": ("_tenants", "Show each tenant's backlog, or set the limits for each."),
        "ui": ("_monitor", "Serve the dashboard and Prometheus metrics."),
    },
    "Manage": {
        "dead": ("_dead", "List, show, retry, edit and drop dead letters."),
        "cancel": ("_control", "Settle waiting messages undelivered."),
        "pause": ("_control", "Stop deliveries."),
        "resume": ("_control", "Start deliveries again."),
        "seek": ("_control", "Move a group to a position or a time."),
        "complete": ("_control", "End a queue's stream: no more writes."),
        "reopen": ("_control", "Take writes again."),
        "configure": ("_configure", "Show or change the stored options."),
        "topic": ("_topic", "List, make, configure and delete topics."),
    },
    "Jobs": {
        "job": ("_jobs", "List, show, retry and cancel jobs."),
        "workers": ("_jobs", "Show the live workers, and what they run."),
        "schedules": ("_jobs", "Show the schedules, with their next ticks."),
    },
    "Protect": {
        "verify": ("_protect", "Read everything, and name any damage."),
        "repair": ("_protect", "Save what can be saved from a damaged directory."),
        "backup": ("_protect", "Copy a directory while it is in use."),
    },
    "Run": {
        "worker": ("_worker", "Run an application's tasks."),
        "serve": ("_serve", "Serve streams over HTTP."),
        "forward": ("_transfer", "Drain a queue or topic to NATS or Kafka."),
    },
}
_COMMANDS = {name: entry for section in _SECTIONS.values() for name, entry in section.items()}


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        use_utf8()
        # On Windows click would expand `*`, `~` and `%NAME%` in every argument, a message too.
        return super().main(*args, **{**options, "windows_expand_args": False})

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = load(f"{__name__}.{_COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, "import_" if cmd_name == "import" else cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(n.ljust(width), text) for n, (_, text) in section.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        commands = [
            CompletionItem(name, help=summary)
            for name, (_, summary) in _COMMANDS.items()
            if name.startswith(incomplete)
        ]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
            return result
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except click.ClickException as error:
            if type(error) is not click.exceptions.NoArgsIsHelpError:
                vars(error)["message"] = visible(error.message, keep=LAYOUT)
            raise
        except (stowq.Error, OSError, ImportError, TypeError, ValueError) as error:
            if is_broken_pipe(error):
                discard_stdout()
                ctx.exit()
            if os.environ.get("STOWQ_TRACEBACK"):
                raise
            raise click.ClickException(visible(_explain(error))) from None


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
    """Inspect and manage a queue, or any other stowq directory, beside live workers."""
