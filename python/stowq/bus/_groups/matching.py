"""The members of `Bus.consumer`: one for each topic that matches, as topics come and go."""

from __future__ import annotations

import fnmatch
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from stowq._backend.bus import Catalog
from stowq._os.locks import run_unlocked
from stowq._os.threads import Scheduler
from stowq._os.waiting import stall_timeout
from stowq._units import Place
from stowq.bus._groups.member import Assignor, TopicContext
from stowq.bus._groups.members import Members, Owned, Reading, TopicPartition

log = logging.getLogger("stowq.bus")

_TRY_AGAIN = 1.0


class TopicSource(NamedTuple):
    """What a consumer of several topics needs of its bus."""

    catalog: Catalog
    scheduler: Scheduler
    open: Callable[[str], TopicContext | None]
    """A topic, if it exists. It makes none."""
    listeners: set[MatchingTopics]
    """The bus offers these each topic that it opens, and closes them at its end."""


class MatchingTopics(Members):
    def __init__(
        self,
        source: TopicSource,
        patterns: Sequence[str],
        group: str | None,
        start: Place,
        assignor: Assignor,
        auto_commit: bool,
    ) -> None:
        super().__init__(group, assignor, auto_commit)
        self.scheduler, self.timer = Scheduler("stowq-topics"), source.scheduler
        self._source = source
        self._patterns = patterns
        self._matches = re.compile("|".join(map(fnmatch.translate, patterns))).match
        # `start` is for the topics that exist now. Of any later one, every event is new.
        self._starts = dict.fromkeys(filter(self._matches, source.catalog.topics()), start)
        self._failing: set[str] = set()

    def _reset(self) -> None:
        super()._reset()
        self._stop_watching: Callable[[], None] | None = None
        self._is_joined = self._is_planned = self._is_retry_planned = False

    @property
    def is_joined(self) -> bool:
        return self._is_joined

    def join(self) -> None:
        self.check_present()
        if self._is_joined:
            return
        with self.lock:
            if self._stop_watching is None:
                self._stop_watching = self._source.catalog.watch(self._plan)
                self._source.listeners.add(self)
        if self.has_left:  # The close may have come too early to undo that.
            self.close()
        self._follow()
        self._is_joined = True

    def rebalance(self) -> None:
        self._follow()
        for member in self.by_topic.values():
            with self.unless_deleted(member):
                member.rebalance()

    # Following the topics

    def _follow(self) -> None:
        for name in self._names():
            self._follow_topic(name)

    def _names(self) -> list[str]:
        """Those of the topics to join, or to let go of."""
        stored = self._source.catalog.topics()
        for name, member in self.by_topic.items():
            # It may be newer than `stored`.
            if not member.topic.catalog.owns(stored.get(name)) and member.topic.is_deleted():
                member.close()
        joined = {name for name, it in self.by_topic.items() if it.is_joined and not it.closed}
        return sorted({*self.by_topic, *filter(self._matches, stored)} - joined)

    def _follow_topic(self, name: str) -> None:
        member = self.by_topic.get(name)
        if member is not None and not member.closed:
            self._join(member.topic)
        elif (topic := self._source.open(name)) is not None:
            self._join(topic)
        elif member is not None:
            with self.lock:
                self.by_topic = {n: m for n, m in self.by_topic.items() if m is not member}

    def _join(self, topic: TopicContext) -> None:
        with self.lock:
            member = self.by_topic.get(topic.name)
            if topic.catalog.is_known_deleted:
                return  # Its successor may have joined meanwhile.
            if member is None or member.closed or member.topic is not topic:
                member = self._new_member(topic, self._starts.pop(topic.name, "earliest"))
                self.by_topic = self.by_topic | {topic.name: member}
        if self.has_left:
            return member.close()
        with self.unless_deleted(member):
            member.join()

    def offer(self, topic: TopicContext) -> None:
        """Join a topic that the bus is opening, before its program can publish anything.

        In memory, an event that every group has committed is soon overwritten.
        """
        if self._stop_watching is not None and self._matches(topic.name):
            self._attempt(topic.name, lambda _: self._join(topic))

    def _plan(self) -> None:
        if not self._is_planned:
            self._is_planned = True
            self.scheduler.later(0, self._follow_in_background)

    def _follow_in_background(self) -> None:
        self._is_planned = False
        if self.has_left or self._stop_watching is None:  # A forked child joins when it reads.
            return
        self._attempt("*", lambda _: self._follow_each())

    def _follow_each(self) -> None:
        for name in self._names():
            self._attempt(name, self._follow_topic)

    def _attempt(self, name: str, step: Callable[[str], None]) -> None:
        """One topic's trouble must keep no other from being read."""
        try:
            with stall_timeout(0):
                step(name)
            self._failing.discard(name)
        except Exception:
            if self.has_left:
                return
            if name not in self._failing:
                self._failing.add(name)
                log.exception("a consumer of %s cannot join %r yet, and keeps trying", self, name)
            if not self._is_retry_planned:
                self._is_retry_planned = True
                self.scheduler.later(_TRY_AGAIN, self._retry)

    def _retry(self) -> None:
        self._is_retry_planned = False
        self._follow_in_background()

    def member_closed(self, member: Reading) -> None:
        if member.topic.closed and not self.has_left:
            self._plan()

    def lets_go_of(self, member: Reading) -> bool:
        return member.topic.is_deleted()

    # For the consumer

    def check_present(self) -> None:
        if self.has_left:
            raise self._closed_error()

    def member_of(self, topic: str | None) -> Reading | None:
        if topic is None:
            [topic, *others] = self._patterns
            if others or set(topic) & set("*?"):
                raise ValueError(f"this consumer reads {self}, so say which with topic=")
        if not self._matches(topic):
            raise ValueError(f"what comes from topic {topic!r} is not from {self}")
        return self.by_topic.get(topic)

    def label(self, owned: Owned) -> TopicPartition:
        return TopicPartition(owned.member.topic.name, owned.index)

    def close(self) -> None:
        self.has_left = True
        self.stop()
        self._source.listeners.discard(self)
        with ExitStack() as closing:
            if self._stop_watching is not None:
                closing.callback(run_unlocked, self._end_watch)
            for member in self.by_topic.values():
                closing.callback(member.close)

    def _end_watch(self) -> None:
        with self.lock:
            stop_watching, self._stop_watching = self._stop_watching, None
        if stop_watching is not None:
            stop_watching()

    def __str__(self) -> str:
        return f"topics {', '.join(map(repr, self._patterns))}"
