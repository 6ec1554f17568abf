"""What a run was measured on."""

import contextlib
import os
import platform
import re
import sqlite3
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benches.harness.trial import find_program

_PACKAGES = (
    "stowq",
    "diskcache",
    "granian",
    "honker",
    "huey",
    "celery",
    "dbos",
    "dramatiq",
    "janus",
    "litequeue",
    "localqueue",
    "nats-py",
    "persist-queue",
    "redis",
    "rocksq",
    "rq",
    "taskiq",
    "taskiq-redis",
)
_SERVERS = ("nats-server", "redis-server")
_PRODUCT = ("python", "rust", "Cargo.toml", "Cargo.lock")


def describe(directory: Path) -> dict[str, object]:
    versions = {"Python": platform.python_version(), "SQLite": sqlite3.sqlite_version}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    for name in _SERVERS:
        if program := find_program(name):
            banner = subprocess.check_output([program, "--version"], text=True)
            versions[name] = re.findall(r"\d+\.\d+\.\d+", banner)[0]
    mount = _mount(directory.resolve())
    return {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.release().split('-')[0]}",
        "file_system": mount.fstype,
        "disk": "a virtual disk"
        if mount.device.startswith(("/dev/vd", "/dev/xvd"))
        else mount.device,
        "versions": versions,
    }


def describe_code() -> str:
    """Which stowq is measured. Its version alone does not tell a release from later work."""
    version = f"version number {metadata.version('stowq')}"
    try:
        commit = _git("log", "-1", "--format=%h")
        edited = " with changes that were not committed" if _git("status", "--porcelain") else ""
    except (OSError, subprocess.CalledProcessError):
        return f"a copy of stowq with {version}"
    return f"stowq at commit {commit}{edited} ({version})"


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments, "--", *_PRODUCT]
    root = Path(__file__).parents[2]
    return subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.DEVNULL).strip()


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _mount(directory: Path) -> Any:
    mounts = [m for m in psutil.disk_partitions(all=True) if directory.is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
