"""Hash every file in a directory through a queue, while a producer and a worker get SIGKILL.

    python hash_files.py [DIRECTORY]

`produce` and `work` are the whole application. The rest starts them, kills two of them, and then
checks what they reported against hashes of its own. It exits with 1 if anything was lost.
"""

import hashlib
import multiprocessing
import os
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import click

import stowq

PRODUCERS = 2
WORKERS = 3
PATIENCE = 30  # Seconds without any news, after which the missing files count as lost.


@dataclass(frozen=True)
class Job:
    path: bytes  # A file's name need not be text.


def produce(report: Connection, directory: str, paths: list[bytes]) -> None:
    with stowq.Queue(directory, type=Job) as queue:
        for path in paths:
            # A producer can die between storing a job and hearing so. Its successor sends
            # the job again, and the id keeps that from making a second one.
            queue.enqueue(Job(path), dedup_id=hashlib.sha256(path).hexdigest())
            report.send(("confirmed", path, None))


def work(report: Connection, directory: str, doomed_at: int | None = None) -> None:
    with stowq.Queue(directory, type=Job) as queue:
        for count, message in enumerate(queue.reader()):
            with message:  # Acks at the end of the block.
                if count == doomed_at:
                    report.send(("holding", message.value.path, None))
                    time.sleep(3600)  # Waits to be killed with a job in hand.
                digest = sha256(message.value.path)
                report.send(("hashed", message.value.path, (digest, message.attempt)))


def sha256(path: bytes) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class Tally:
    confirmed: set[bytes] = field(default_factory=set)
    digests: defaultdict[bytes, list[str]] = field(default_factory=lambda: defaultdict(list))
    redelivered: int = 0


class Crew:
    """Child processes, each with a pipe of its own, so that a kill cannot jam another's reports."""

    def __init__(self) -> None:
        self._processes: dict[Connection, BaseProcess] = {}

    def start(self, function: Callable[..., None], *args: object) -> Connection:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("spawn").Process(
            target=function, args=(theirs, *args)
        )
        process.start()
        theirs.close()
        self._processes[ours] = process
        return ours

    def kill(self, member: Connection) -> int | None:
        process = self._processes[member]
        process.kill()
        process.join()
        return process.pid

    def kill_all(self) -> None:
        for member in self._processes:
            self.kill(member)

    def reports(self) -> Iterator[tuple[Connection, tuple[str, bytes, Any]]]:
        while ready := wait([each for each in self._processes if not each.closed], PATIENCE):
            for member in [each for each in self._processes if each in ready]:
                try:
                    yield member, member.recv()
                except EOFError:
                    member.close()


def run(directory: str, paths: list[bytes], crew: Crew) -> Tally:
    tally = Tally()
    shares = [paths[number::PRODUCERS] for number in range(PRODUCERS)]
    doomed_producer, *_ = [crew.start(produce, directory, share) for share in shares]
    # Alone at first, or the others might finish before it has reached the job that it dies with.
    crew.start(work, directory, len(paths) // (4 * WORKERS))

    with click.progressbar(length=len(paths), label="Hashing", show_pos=True) as progress:

        def say(news: str) -> None:
            click.echo(f"\r\033[K{news}" if sys.stdout.isatty() else news)

        for member, (event, path, detail) in crew.reports():
            if event == "confirmed":
                tally.confirmed.add(path)
                if member is doomed_producer and path == shares[0][len(shares[0]) // 3]:
                    say(f"Killed producer {crew.kill(member)}; another takes over its files")
                    crew.start(
                        produce, directory, [p for p in shares[0] if p not in tally.confirmed]
                    )
            elif event == "holding":
                say(f"Killed worker {crew.kill(member)}, which holds {shown(path)}")
                for _ in range(WORKERS):
                    crew.start(work, directory)
            else:
                digest, attempt = detail
                progress.update(path not in tally.digests)
                tally.digests[path].append(digest)
                if attempt > 1:
                    tally.redelivered += 1
                    say(f"Another worker has hashed {shown(path)}, at attempt {attempt}")
            if len(tally.confirmed) == len(tally.digests) == len(paths):
                break
    return tally


def readable_files(root: Path) -> Iterator[bytes]:
    for folder, subfolders, names in os.walk(os.fsencode(root)):
        with suppress(ValueError):  # It is not part of the standard library, and can be huge.
            subfolders.remove(b"site-packages")
        paths = (os.path.join(folder, name) for name in names)
        yield from (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))


def shown(path: bytes) -> str:
    return repr(os.fsdecode(os.path.basename(path)))


@click.command(help=__doc__.partition("\n")[0])
@click.argument(
    "root",
    metavar="[DIRECTORY]",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default=sysconfig.get_path("stdlib"),
)
def main(root: Path) -> None:
    paths = sorted(readable_files(root))
    if not paths:
        raise click.UsageError(f"{root} has no readable files")
    click.echo(f"{len(paths):,} files in {root}; {PRODUCERS} producers and {WORKERS} workers")
    crew, start = Crew(), time.monotonic()
    # Under /var/tmp, since /tmp is often in memory.
    home = None if sys.platform == "win32" else "/var/tmp"
    with tempfile.TemporaryDirectory(prefix="stowq-demo-", dir=home) as directory:
        try:
            tally = run(directory, paths, crew)
        finally:
            crew.kill_all()
    seconds = time.monotonic() - start

    counts = {
        "confirmed": len(tally.confirmed),
        "processed": len(tally.digests),
        "redelivered": tally.redelivered,
        "lost": sum(path not in tally.digests for path in paths),
        "wrong hashes": sum(set(found) != {sha256(path)} for path, found in tally.digests.items()),
    }
    for name, count in counts.items():
        click.echo(f"{name:>14} {count:>8,}")
    if counts["lost"] or counts["wrong hashes"]:
        raise click.ClickException("not every file was hashed correctly")
    click.echo(f"Every file was hashed in {seconds:.1f} s, and every hash is right.")


if __name__ == "__main__":
    main()
