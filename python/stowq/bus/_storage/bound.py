"""The catalog as one topic's handles see it: a later topic of the same name is not theirs."""

from collections.abc import Callable
from contextlib import suppress

from stowq._backend.bus import ID, Catalog, Deleted, Membership, Settings, unique_name
from stowq._errors import Error
from stowq.bus._storage.changes import TopicChanges


class BoundCatalog:
    """A `Catalog` whose calls raise `Deleted` once the topic that had `settings` is gone.

    `check` may refuse new settings. `on_deleted` is called once, by any thread and under any lock.
    """

    def __init__(
        self,
        catalog: Catalog,
        changes: TopicChanges,
        topic: str,
        settings: Settings,
        check: Callable[[Settings], None],
    ) -> None:
        self.id: str | None = settings.get(ID)
        self.on_deleted: Callable[[], object] = lambda: None
        self._catalog = catalog
        self._changes = changes
        self._topic = topic
        self._check = check
        self._finder: dict[None, object] = {}
        self.delete_topic, self.sweep = catalog.delete_topic, catalog.sweep

    @property
    def is_known_deleted(self) -> bool:
        return bool(self._finder)

    def is_deleted(self) -> bool:
        """False too if the settings cannot be read."""
        with suppress(Error, OSError):
            self.topics()
        return self.is_known_deleted

    def check_exists(self) -> None:
        if self.is_deleted():
            raise Deleted.topic(self._topic) from None

    def owns(self, settings: Settings | None) -> bool:
        return not self._finder and settings is not None and settings.get(ID) == self.id

    def _require(self, settings: Settings | None) -> None:
        if not self.owns(settings):
            if self._finder.setdefault(None, token := object()) is token:
                self.on_deleted()
            raise Deleted.topic(self._topic)

    def topics(self) -> dict[str, Settings]:
        topics = {} if self._finder else self._catalog.topics()
        self._require(topics.get(self._topic))
        return topics

    def update_topic(self, topic: str, change: Callable[[Settings | None], Settings]) -> Settings:
        def checked(stored: Settings | None) -> Settings:
            self._require(stored)
            self._check(settings := change(stored))
            return settings

        return self._catalog.update_topic(topic, checked)

    def watch(self, changed: Callable[[], None]) -> Callable[[], None]:
        self.check_exists()
        return self._changes.watch(self._topic, changed)

    def join(self, topic: str, group: str, member: str, changed: Callable[[], None]) -> Membership:
        self.check_exists()
        return self._catalog.join(unique_name(topic, self.id), group, member, changed)

    def close(self) -> None:
        """The bus closes the catalog itself."""
