"""The worker's log: one line for each attempt."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Callable

from stowq._errors import Closed, Error, LeaseLost, Poisoned
from stowq._reports import describe, exc_info
from stowq.tasks._running import RunningJob

log = logging.getLogger("stowq.tasks")

_HEADLINE = 300
_RETRY_SECONDS = 1


def one_line(text: str) -> str:
    """`text`, shortened, and with no character that could forge a line or act on a terminal."""
    text = text if len(text) <= _HEADLINE else text[:_HEADLINE] + "…"
    return text if text.isprintable() else repr(text)[1:-1]


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def log_success(job: RunningJob, seconds: float) -> None:
    if job.attempt == 1:
        _log_attempt(logging.INFO, job, "succeeded in %s", duration(seconds))
    else:
        event = "succeeded in %s at attempt %d"
        _log_attempt(logging.INFO, job, event, duration(seconds), job.attempt)


def log_failure(job: RunningJob, error: BaseException, retry_in: float | None) -> None:
    """`retry_in` is None if the job is dead."""
    allowed, reason = job.definition.attempts, one_line(describe(error)[0])
    attempt = f"{job.attempt} of {allowed}" if allowed else str(job.attempt)
    if retry_in is None:
        event = "is dead after attempt %s: %s"
        _log_attempt(logging.ERROR, job, event, attempt, reason, error=error)
    else:
        event = "failed attempt %s, retry in %s: %s"
        _log_attempt(logging.WARNING, job, event, attempt, duration(retry_in), reason, error=error)


def _log_attempt(
    level: int, job: RunningJob, event: str, *values: object, error: BaseException | None = None
) -> None:
    if log.isEnabledFor(level):
        task, job_id = job.task, job.id
        # Error trackers group by template, so it has the task and the event, and no more.
        template = f"{task.replace('%', '%%')} %s {event}"
        raised = None if error is None else exc_info(error)
        # Not `log.log`, which searches the stack: this line is half of what a quick job costs.
        record = log.makeRecord(log.name, level, "", 0, template, (job_id, *values), raised)
        vars(record).update(job_id=job_id, task=task, queue=job.queue, attempt=job.attempt)
        log.handle(record)


def insist(what: str, action: Callable[[], object]) -> None:
    """Repeat `action` through a full disk or an outage. Giving up would strand a held job."""
    reported = None
    while True:
        try:
            action()
            return
        except LeaseLost:
            log.warning("could not %s: it has gone to another worker", what)
            return
        except (Closed, Poisoned):
            raise
        except (Error, OSError) as error:
            if reported != (reported := str(error)):
                log.error("cannot %s, and will keep trying: %s", what, error)
            time.sleep(_RETRY_SECONDS)


class _OneLineEach(logging.Formatter):
    """Leaves out a job's traceback, which is stored with the job, and could forge lines here."""

    def format(self, record: logging.LogRecord) -> str:
        if record.exc_info and record.name == log.name and hasattr(record, "job_id"):
            record = copy.copy(record)
            record.exc_info = record.exc_text = None
        return super().format(record)


def log_to_stderr(level: str) -> None:
    """For a command: show the log, unless the application has said where logs go."""
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_OneLineEach("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
        logging.basicConfig(handlers=[handler])
    if log.level == logging.NOTSET:
        log.setLevel(level)
