"""Runs a framework's own tests on Redis and on stowq, and compares: `run.py NAME [PYTEST ARGS]`.

The tests come from the source package of the installed version, which is unpacked under `target`.
By default they reach for servers on the usual ports, and empty those. So they run in a network
namespace that has only a loopback, beside a Redis of their own on another port.

A suite is `NAME_suite.py`, which is also a pytest plugin. It finds "redis" or "stowq" in
STOWQ_OUTSIDE_ON, and in STOWQ_OUTSIDE_AT that Redis's URL or an empty directory. The Redis is
there on both sides, at STOWQ_OUTSIDE_REDIS. A suite has:

    PACKAGE       the package whose tests these are
    FILES         those to run
    LEFT_OUT      by reason, patterns for the ids of the tests that run on neither
    EXCEPTIONS    by reason, patterns for those that pass on Redis and not on stowq
    prepare       if it needs one, a function that is given the unpacked directory

The run fails unless the exceptions are exactly the differences.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tarfile
from collections import Counter
from fnmatch import fnmatchcase
from importlib import import_module, metadata
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
DOWNLOADS = HERE.parents[1] / "target" / "outside"
REDIS_PORT = 16379
REDIS_URL = f"redis://127.0.0.1:{REDIS_PORT}"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP
_SECONDS_PER_TEST = 300

_outcomes = {}


def reason_for(test, reasons):
    """The reason one of whose patterns ends the id `test`, or None."""
    matches = (
        why for why, each in reasons.items() if any(fnmatchcase(test, f"*{p}") for p in each)
    )
    return next(matches, None)


def is_cut_off():
    # Some kernels give every namespace tunnels, which lead nowhere until they have a route.
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    return not routes and os.environ.get("STOWQ_OUTSIDE_NETWORK") not in (None, _network())


def _network():
    return os.readlink("/proc/self/ns/net")


# This file is a plugin too.


def pytest_configure():
    if not is_cut_off():
        sys.exit("these tests empty the servers that they find: start them through run.py")


def pytest_collection_modifyitems(items):
    left_out = import_module(os.environ["STOWQ_OUTSIDE_SUITE"]).LEFT_OUT
    _outcomes.update(
        {each.nodeid: "left out" for each in items if reason_for(each.nodeid, left_out)}
    )
    items[:] = [each for each in items if each.nodeid not in _outcomes]


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish():
    Path(os.environ["STOWQ_OUTSIDE_REPORT"]).write_text(json.dumps(_outcomes, indent=1))


def unpacked(package):
    version = metadata.version(package)
    source = DOWNLOADS / f"{package}-{version}"
    if not source.exists():
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=DOWNLOADS) as folder:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            wanted = ["--no-binary", package, "--dest", folder, f"{package}=={version}"]
            subprocess.run([*download, *wanted], check=True)
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")
            Path(folder, source.name).rename(source)
    return source


def run_on(side, name, source, arguments):
    """Each test's outcome, by id."""
    from rig.processes import Children, wait_for_port

    report = DOWNLOADS / f"{name}-{side}.json"
    report.unlink(missing_ok=True)
    with TemporaryDirectory() as folder, Children() as children:
        address = ["--bind", "127.0.0.1", "--port", REDIS_PORT]
        wait_for_port(children.start("redis-server", *address, "--dir", folder), REDIS_PORT)
        place = REDIS_URL if side == "redis" else mkdtemp(dir=folder)
        paths = filter(None, [str(HERE), os.environ.get("PYTHONPATH")])
        variables = {"SUITE": name, "ON": side, "AT": place, "REPORT": str(report)}
        variables["REDIS"] = REDIS_URL
        env = os.environ | {f"STOWQ_OUTSIDE_{key}": value for key, value in variables.items()}
        # A worker that reloads itself runs whichever "python" comes first.
        env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        options = ["-p", "run", "-p", name, "-o", "addopts=", f"--timeout={_SECONDS_PER_TEST}"]
        files = import_module(name).FILES
        status = subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "--tb=line",
                "--show-capture=no",
                *options,
                *files,
                *arguments,
            ],
            cwd=source,
            env=env | {"PYTHONPATH": os.pathsep.join(paths)},
        ).returncode
    if status not in (0, 1):
        sys.exit(f"pytest could not run the tests on {side}")
    return json.loads(report.read_text())


def compare(suite, on_redis, on_stowq):
    """Print the counts. Returns whether they are as the suite says."""
    for side, outcomes in [("Redis", on_redis), ("stowq", on_stowq)]:
        counts = sorted(Counter(outcomes.values()).items())
        print(f"{side}: {', '.join(f'{count} {outcome}' for outcome, count in counts)}")
    expected = [test for test, outcome in on_redis.items() if outcome == "passed"]
    excepted, faults = Counter(), [] if expected else ["no test passed on Redis"]
    for test in expected:
        reason, has_passed = reason_for(test, suite.EXCEPTIONS), on_stowq.get(test) == "passed"
        if has_passed and reason:
            faults.append(f"passes, and needs no exception: {test}")
        elif reason:
            excepted[reason] += 1
        elif not has_passed:
            faults.append(f"passes only on Redis: {test}")
    print(*(f"{count} only on Redis: {reason}" for reason, count in excepted.items()), sep="\n")
    print(*faults, sep="\n")
    return not faults


def main(name, *arguments):
    suite = import_module(f"{name}_suite")
    source = unpacked(suite.PACKAGE)
    if "STOWQ_OUTSIDE_NETWORK" not in os.environ:
        os.environ["STOWQ_OUTSIDE_NETWORK"] = _network()
        as_root = ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", "--net", *as_root, sys.executable, *sys.argv])
    pytest_configure()
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if hasattr(suite, "prepare"):
        suite.prepare(source)
    outcomes = [run_on(side, suite.__name__, source, arguments) for side in ("redis", "stowq")]
    sys.exit(0 if compare(suite, *outcomes) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
