"""The worker's log: one line for each attempt."""

import copy
import logging
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from stowq._errors import Closed, Error, LeaseLost, Poisoned
from stowq._os.waiting import is_overdue
from stowq._reports import describe, exc_info
from stowq.tasks._running import RunningJob
from stowq.tasks._store.ids import id_of

log = logging.getLogger("stowq.tasks")

_HEADLINE = 300
_RETRY_SECONDS = 1


def one_line(text: str) -> str:
    """`text`, shortened, and with no character that could forge a line or act on a terminal."""
    text = text if len(text) <= _HEADLINE else text[:_HEADLINE] + "…"
    return text if text.isprintable() else repr(text)[1:-1]


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def log_successes(ended: Iterable[tuple[RunningJob, object, float]], secret: bytes) -> None:
    """Each job comes with its result and how long it ran."""
    # Making a record is a tenth of what a quick job costs, so a batch's records are copies of one.
    # An application's own factory must see each, though.
    is_plain = logging.getLogRecordFactory() is logging.LogRecord
    common = vars(logging.LogRecord(log.name, logging.INFO, "", 0, "", (), None))
    for job, _, seconds in ended:
        job_id = id_of(secret, job.queue, job.message.position, job.stored_headers)
        args: tuple[object, ...] = job_id, duration(seconds)
        if job.attempt == 1:
            template = _template(job.task, "succeeded in %s")
        else:
            template = _template(job.task, "succeeded in %s at attempt %d")
            args += (job.attempt,)
        if is_plain:
            record = logging.LogRecord.__new__(logging.LogRecord)
            record.__dict__ = common.copy()
            record.msg, record.args = template, args
        else:
            record = log.makeRecord(log.name, logging.INFO, "", 0, template, args, None)
        _handle(record, job, job_id)


def log_failure(job: RunningJob, error: BaseException, retry_in: float | None) -> None:
    """`retry_in` is None if the job is dead."""
    allowed, reason = job.definition.attempts, one_line(describe(error)[0])
    attempt = f"{job.attempt} of {allowed}" if allowed else str(job.attempt)
    if retry_in is None:
        level, event, waits = logging.ERROR, "is dead after attempt %s: %s", []
    else:
        level, event = logging.WARNING, "failed attempt %s, retry in %s: %s"
        waits = [duration(retry_in)]
    if log.isEnabledFor(level):
        template, args = _template(job.task, event), (job.id, attempt, *waits, reason)
        record = log.makeRecord(log.name, level, "", 0, template, args, exc_info(error))
        _handle(record, job, args[0])


def log_cancel(job: RunningJob) -> None:
    if log.isEnabledFor(logging.INFO):
        template = _template(job.task, "was cancelled while it ran")
        _handle(
            log.makeRecord(log.name, logging.INFO, "", 0, template, (job.id,), None), job, job.id
        )


@cache
def _template(task: str, event: str) -> str:
    """Error trackers group by template, so it has the task and the event, and no more."""
    return f"{task.replace('%', '%%')} %s {event}"


def _handle(record: Any, job: RunningJob, job_id: object) -> None:
    """Not `log.log`, which searches the stack for its caller."""
    record.job_id, record.task = job_id, job.task
    record.queue, record.attempt = job.queue, job.attempt
    log.handle(record)


def retry(what: str, action: Callable[[], object]) -> None:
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
            if is_overdue():  # The supervisor has set a `stall_timeout`, to stay responsive.
                raise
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


def _is_unprinted(record: logging.LogRecord) -> bool:
    """Whether no handler has printed the record on its way to the root logger."""
    logger = log if record.name == log.name else logging.getLogger(record.name)
    while logger.parent:
        for handler in logger.handlers:
            prints = getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
            if prints and record.levelno >= handler.level and handler.filter(record):
                return False
        logger = logger.parent
    return True


def log_to_stderr(level: int | str) -> None:
    """Show the log, unless the application has said where logs go."""
    # By default `dictConfig` disables the loggers that exist, and ours do before the application.
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] == "stowq":
            logging.getLogger(name).disabled = False
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_OneLineEach("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
        handler.addFilter(_is_unprinted)
        logging.basicConfig(handlers=[handler])
    if log.level == logging.NOTSET:
        log.setLevel(level)
