"""Each extra, and what stowq always needs, at the lowest versions that pyproject.toml allows."""

import json
import shlex
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from rig.pages import ROOT

pytestmark = pytest.mark.timeout(900)

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TOOLS = "httpx hypothesis markdown-it-py pytest pytest-timeout"

# For each extra, the other packages that its tests need, and those tests as pytest's arguments.
TRIALS = {
    "required": (
        "attrs cronsim nats-py numpy pandas prometheus-client pydantic starlette uvicorn uvloop",
        "tests/queue/contract/test_values.py tests/tasks/test_arguments.py"
        " tests/tasks/test_conversions.py tests/cli/test_frame.py tests/cli/test_put.py"
        " tests/cli/test_get.py tests/cli/test_transfer.py -k 'not (nats or another_release)'",
    ),
    "celery": (
        "",
        "tests/contrib/test_celery_transport.py tests/contrib/test_celery_results.py"
        " tests/contrib/test_celery_workers.py"
        # Celery 5.5 miscounts the parts of a nested chord.
        " -k 'not (fifty or gevent or unwritable or nested)'",
    ),
    "cron": ("", "tests/tasks/test_cron.py"),
    "django": ("cronsim nats-py watchfiles", "tests/contrib/test_django.py -k 'not postgresql'"),
    "dramatiq": ("", "tests/contrib/test_dramatiq.py"),
    "kafka": ("aiohttp nats-py", "tests/nats -k kafka"),
    "metrics": ("", "tests/monitoring/test_metrics.py"),
    "nats": ("", "tests/nats/test_tls_floor.py tests/nats/test_connecting.py"),
    "otel": ("opentelemetry-sdk", "tests/monitoring/test_tracing.py"),
    "pure": (
        "",
        "tests/format/test_version_1.py tests/format/test_version_2.py tests/pure/test_exchange.py",
    ),
    "reload": ("", "tests/tasks/test_reload.py"),
    "server": (
        "standardwebhooks",
        "tests/streams/test_serve.py tests/streams/test_admin.py tests/streams/test_endpoints.py"
        " tests/streams/test_telemetry.py tests/streams/test_docs.py",
    ),
    "ui": ("fastapi", "tests/ui/test_http.py"),
}


def floors(extra):
    lines = PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, [])
    return {
        canonicalize_name(each.name): Version(specifier.version)
        for each in map(Requirement, lines)
        if not each.marker or each.marker.evaluate()
        for specifier in each.specifier
        if specifier.operator == ">="
    }


@pytest.mark.parametrize("extra", TRIALS)
def test_the_lowest_versions_work(environment_without_pip, wheel, extra):
    environment = environment_without_pip
    uv = environment.uv
    others, tests = TRIALS[extra]
    chosen = ["--extra", extra] if extra in PROJECT["optional-dependencies"] else []
    uv("install", "--resolution", "lowest-direct", "-r", ROOT / "pyproject.toml", *chosen)
    installed = json.loads(uv("list", "--format", "json"))
    versions = {canonicalize_name(each["name"]): Version(each["version"]) for each in installed}
    lowest = floors(extra)
    assert {name: versions[name] for name in lowest} == lowest

    pins = [f"{name}=={version}" for name, version in lowest.items()]
    uv("install", *pins, *TOOLS.split(), *others.split())
    uv("install", "--no-deps", wheel)
    pytest_in_root = "env", "-C", ROOT, environment.python, "-m", "pytest", "-pno:cacheprovider"
    environment.run(*pytest_in_root, "--quiet", *shlex.split(tests))


def test_every_extra_is_tried_and_every_requirement_has_a_floor():
    extras = PROJECT["optional-dependencies"]
    assert TRIALS.keys() == {"required", *extras}
    for lines in (PROJECT["dependencies"], *extras.values()):
        assert [line for line in lines if ">=" not in str(Requirement(line).specifier)] == []
