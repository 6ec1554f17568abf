"""The worker's log beside an application's own logging."""

import logging

import pytest

import stowq
from rig.waiting import DEADLINE

CONFIGURED = """
import logging.config
to_stderr = {{"handlers": ["stderr"], "level": "INFO"}}
handlers = {{"stderr": {{"class": "logging.StreamHandler"}}}}
if "pytest" not in sys.modules:
    logging.config.dictConfig({{"version": 1, "handlers": handlers, {where}}})

@app.task(retry=stowq.Retry(attempts=1))
def fails():
    logging.getLogger("shop.mail").info("of the shop")
    logging.getLogger("library").warning("of a library")
    raise KeyError
"""


@pytest.mark.parametrize("where", ["'root': to_stderr", "'loggers': {'shop': to_stderr}"])
def test_with_a_dict_config_each_line_is_shown_once(project, where):
    project.write(CONFIGURED.format(where=where)).fails.enqueue()
    lines = project.burst().splitlines()
    for words in ("worker ready", "is dead after", "of the shop", "of a library"):
        assert sum(words in line for line in lines) == 1, words


def test_a_log_handler_may_use_stowq(app, tmp_path, caplog):
    class ToBus(logging.Handler):
        def emit(self, record):
            bus.topic("lines").publish(record.getMessage())
            published.append(record.getMessage())

    caplog.set_level(logging.INFO, "stowq.tasks")
    job, logger = app.task(name="one")(lambda: 1).enqueue(), logging.getLogger("stowq.tasks")
    published = []
    with stowq.Bus(tmp_path / "log") as bus:
        logger.addHandler(handler := ToBus())
        try:
            with app.worker(processes=0):
                job.result(DEADLINE)
        finally:
            logger.removeHandler(handler)
        assert any("succeeded" in line for line in published)
