"""Producer and worker processes on one queue, to be killed and replaced at will."""

import itertools
import json
import os
import random
import sys
from dataclasses import dataclass

import stowq
from faults import member
from faults.tally import Tally
from rig.logs import open_to_append
from rig.processes import Child
from rig.queues import counts
from rig.waiting import eventually

# How far the producers may run ahead of the tally: enough that a fault finds them at work.
_LEAD_BYTES = 3000 * member.ENTRY_BYTES


@dataclass(frozen=True)
class Member:
    name: int
    role: str
    settings: dict
    child: Child


class Crew:
    def __init__(self, path, log, *, prefix=()):
        self.members = []
        self.chance = random.Random(0)
        self.prefix = prefix
        self._path = path
        self._names = itertools.count(1)
        self._tally = Tally()
        self._log_path = log
        self._log = open_to_append(log)
        self._allowed = os.open(f"{log}.allowed", os.O_WRONLY | os.O_CREAT)
        self._read = 0

    def start(self, role, count=1, **settings):
        for name in itertools.islice(self._names, count):
            arguments = [role, name, self._path, self._log_path, json.dumps(settings)]
            child = Child([*self.prefix, sys.executable, member.__file__, *arguments])
            self.members.append(Member(name, role, settings, child))

    def kill(self, *victims):
        self._assert_all_alive()
        # Noted first, so that whoever inherits a message is noted later.
        member.note(self._log, *(("killing", victim.name) for victim in victims))
        for victim in victims:
            victim.child.process.kill()
        for victim in victims:
            victim.child.close()
            self.members.remove(victim)

    def kill_all(self):
        self.kill(*self.members)

    def replace(self, *victims):
        self.kill(*victims)
        for victim in victims:
            self.start(victim.role, **victim.settings)

    def note_power_cut(self):
        member.note(self._log, ("cut", 0))

    @property
    def tally(self):
        """The tally of all that has happened so far."""
        self._assert_all_alive()
        unread = os.fstat(self._log).st_size - self._read
        with open(self._log_path, "rb") as log:
            log.seek(self._read)
            text = log.read(unread - unread % member.ENTRY_BYTES)
        self._read += len(text)
        for line in text.decode().splitlines():
            self._tally.add(line)
        return self._tally

    def wait_for_confirmed(self, more):
        """Let the producers run. They are still at it when this returns."""
        goal = len(self.tally.confirmed) + more

        def enough_is_confirmed():
            confirmed = len(self.tally.confirmed)
            os.ftruncate(self._allowed, self._read + _LEAD_BYTES)
            return confirmed >= goal

        eventually(enough_is_confirmed)

    def finish(self, groups=("default",)):
        """End the producers, let the workers settle everything, and return the tally."""
        self.kill(*(each for each in self.members if each.role == "produce"))
        with stowq.Queue(self._path) as queue:
            queue.sync()  # What a producer wrote just before its death shows at the next sync.

            def settled():
                return all(counts(queue, group).keys() <= {"dead"} for group in groups)

            while not settled():
                before = self.tally.deliveries
                eventually(lambda n=before: self.tally.deliveries > n or settled(), what="progress")
        self.kill_all()
        return self.tally

    def _assert_all_alive(self):
        for each in self.members:
            assert each.child.alive, f"a process ended by itself:\n{each.child.stderr}"

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for each in self.members:
            each.child.close()
        os.close(self._log)
        os.close(self._allowed)
