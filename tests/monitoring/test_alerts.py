import json
import re
import subprocess

import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest

import stowq
from rig import needs
from rig.pages import ROOT
from stowq.metrics import Collector

RULES = ROOT / "docs/examples/alerts.yml"

# A series by the minute, the last minute at which its alert is quiet, and one at which it fires.
CASES = {
    "StowqDeadLetters": ("stowq_dead_letters", "0 50x20", 5, 6),
    "StowqBacklogIsOld": ("stowq_oldest_age_seconds", "0+60x40", 20, 21),
    "StowqBacklogGrows": ("stowq_ready_messages", "1000+100x60", 30, 31),
    "StowqMessagesDropped": ("stowq_dropped_total", "7x10 8x10", 10, 11),
    "StowqMessagesExpired": ("stowq_expired_total", "7x10 8x10", 10, 11),
    "StowqNoWorkers": ("stowq_workers", "2 0x10", 5, 6),
    "StowqTaskFails": ("stowq_job_failures_total", "0+1x10 15+5x40", 25, 26),
    "StowqLeftPaused": ("stowq_paused", "1x90", 59, 60),
    "StowqUnreadable": ("stowq_up", "1 0x10", 2, 3),
    "StowqNotScraped": ("stowq_up", "1 stale", 5, 6),
}
SUCCESSES = {"series": 'stowq_job_successes_total{group="default"}', "values": "0+1x60"}


def promtool(*args, **options):
    command = [needs.program("promtool"), *args]
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def rules():
    return yaml.safe_load(RULES.read_text())["groups"][0]["rules"]


@pytest.mark.parametrize("alert", [rule["alert"] for rule in rules()])
def test_each_alert_fires_when_it_should_and_no_sooner(alert, tmp_path):
    series, values, quiet, firing = CASES[alert]
    fired = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    test = {
        "interval": "1m",
        "input_series": [{"series": f'{series}{{group="default"}}', "values": values}, SUCCESSES],
        "promql_expr_test": [
            {"expr": fired, "eval_time": f"{quiet}m", "exp_samples": []},
            {"expr": fired, "eval_time": f"{firing}m", "exp_samples": [{"value": 1}]},
        ],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_the_metrics_pass_prometheus_lint_and_include_all_that_the_rules_use(tmp_path):
    with stowq.Tasks(tmp_path / "jobs") as app:
        app.task(name="nothing")(lambda: None).enqueue()
    registry = CollectorRegistry()
    registry.register(Collector(tmp_path / "jobs"))
    exposed = generate_latest(registry)
    promtool("check", "metrics", input=exposed)
    used = set(re.findall(r"stowq_\w+", RULES.read_text()))
    assert used <= set(re.findall(r"^stowq_\w+", exposed.decode(), re.MULTILINE))
