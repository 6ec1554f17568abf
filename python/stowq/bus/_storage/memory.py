"""A bus in memory: its topics' settings and its groups' members."""

from collections.abc import Callable, Set

from stowq._backend.bus import ID, Membership, Settings, unique_name
from stowq._os.fork import after_fork
from stowq._os.locks import Mutex


class MemoryCatalog:
    def __init__(self) -> None:
        self._topics: dict[str, Settings] = {}
        self._lock = Mutex()
        self._groups: dict[tuple[str, str], _Group] = {}
        self._watchers: dict[object, Callable[[], None]] = {}
        after_fork(self.close)  # A child's members join anew.

    def topics(self) -> dict[str, Settings]:
        return self._topics.copy()

    def update_topic(self, topic: str, change: Callable[[Settings | None], Settings]) -> Settings:
        with self._lock:
            self._topics[topic] = settings = change(self._topics.get(topic))
        self._notify()
        return settings

    def delete_topic(self, topic: str) -> bool:
        with self._lock:
            if (settings := self._topics.pop(topic, None)) is None:
                return False
        for key in list(self._groups):
            if key[0] == unique_name(topic, settings.get(ID)):
                self._groups.pop(key, None)
        self._notify()
        return True

    def sweep(self, *, wait: bool) -> None:
        """The bus has closed the topic's only handle."""

    def watch(self, changed: Callable[[], None]) -> Callable[[], None]:
        watchers, token = self._watchers, object()
        watchers[token] = changed

        def stop() -> None:
            watchers.pop(token, None)

        return stop

    def _notify(self) -> None:
        for changed in self._watchers.copy().values():
            changed()

    def join(self, topic: str, group: str, member: str, changed: Callable[[], None]) -> Membership:
        return _Membership(self._groups.setdefault((topic, group), _Group()), member, changed)

    def close(self) -> None:
        self._groups, self._watchers = {}, {}


class _Group:
    def __init__(self) -> None:
        self.lock = Mutex()
        self.members: dict[str, Callable[[], None]] = {}
        self.owners: dict[int, str] = {}


class _Membership:
    def __init__(self, group: _Group, name: str, changed: Callable[[], None]) -> None:
        self._group = group
        self._name = name
        group.members[name] = changed
        self._notify_others()

    def members(self) -> list[str]:
        return list(self._group.members)

    def claim(self, partitions: Set[int]) -> Set[int]:
        owners = self._group.owners
        with self._group.lock:
            given_up = {i for i, owner in owners.items() if owner == self._name} - partitions
            for index in given_up:
                del owners[index]
            owned = {i for i in partitions if owners.setdefault(i, self._name) == self._name}
        if given_up:
            self._notify_others()
        return owned

    def leave(self) -> None:
        del self._group.members[self._name]
        self.claim(set())
        self._notify_others()

    def _notify_others(self) -> None:
        for name, changed in self._group.members.copy().items():
            if name != self._name:
                changed()
