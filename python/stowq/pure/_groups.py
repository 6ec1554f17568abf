"""A queue's groups: finding, making and removing them."""

from stowq._errors import Corrupt, NotFound
from stowq.pure._catalog import Catalog
from stowq.pure._delivery import Group
from stowq.pure._events import Totals
from stowq.pure._journal import Journal
from stowq.pure._ledger import Ledger, snapshot
from stowq.pure._manifest import GROUP, STANDBY
from stowq.pure._state import State


class Groups:
    def __init__(self, catalog: Catalog) -> None:
        self.loaded: dict[str, Group] = {}
        self._catalog = catalog
        for name, journal in self.journals().items():
            _, _, owner = journal.listing.role
            if owner is not None:
                self.remove(name)

    def journals(self) -> dict[str, Journal]:
        return {journal.listing.role[1]: journal for journal in self._catalog.with_role(GROUP)}

    def __getitem__(self, name: str) -> Group:
        """Its ledger is folded when it is first asked for."""
        catalog = self._catalog
        if name not in self.loaded:
            if (journal := self.journals().get(name)) is None:
                raise NotFound(f"the queue {catalog.directory.path} has no group {name!r}")
            ledger = Ledger(journal, name, catalog.options["max_dead"])
            self.loaded[name] = Group(ledger, catalog.items)
        return self.loaded[name]

    def ledgers(self) -> list[Ledger]:
        return [self[name].ledger for name in self.journals()]

    def standby(self) -> State:
        """The state that a first group takes over."""
        for journal in self._catalog.with_role(STANDBY):
            return Ledger(journal, "", None).state
        return State(Totals(max(self._catalog.items.sections[0].first, self._catalog.head())))

    def join(self, name: str) -> Group:
        """The group, made now if it is missing and cannot have missed anything."""
        if name not in self.journals():
            if self._catalog.manifest.settled or any(
                ledger.state.totals.has_settled for ledger in self.ledgers()
            ):
                raise NotFound(
                    f"the queue {self._catalog.directory.path} has no group {name!r}, and a new "
                    "one may have missed messages: name it in groups=, or call add_group"
                )
            self.add(name, None)
        return self[name]

    def add(self, name: str, start: int | None) -> None:
        """Make it unless it exists. A `start` of None is the earliest message."""
        if name not in self.journals():
            head = self._catalog.head()
            state = self.standby() if start is None else State(Totals(max(start, head)))
            standbys = self._catalog.with_role(STANDBY)
            self._catalog.add((GROUP, name, None), snapshot(state, name), in_place_of=standbys)

    def remove(self, name: str) -> None:
        try:
            self._catalog.manifest.settled |= self[name].ledger.state.totals.has_settled
        except Corrupt:
            self._catalog.manifest.settled = True
        self._catalog.remove(self.journals()[name])
        if group := self.loaded.pop(name, None):
            group.removed = True
