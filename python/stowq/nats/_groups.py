"""Making, finding, moving and removing a queue's groups."""

from __future__ import annotations

from contextlib import suppress
from secrets import token_hex

from stowq._backend.queue import Place as Start
from stowq._errors import LeaseLost, NotFound, Unsupported
from stowq.nats._census import Census, Survey
from stowq.nats._ledger import Ledger, consumer_name
from stowq.nats._manifest import DEFAULT_GROUP, Group, Manifest
from stowq.nats._site import Site
from stowq.nats._stream import NO_CONSUMER


class Groups:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._ledgers: dict[str, Ledger] = {}
        self._surveys: dict[str | None, Survey] = {}

    def known(self, name: str) -> Ledger:
        """By the manifest as last read."""
        if (group := self.site.manifest.groups.get(name)) is None:
            self._ledgers.pop(name, None)
            self._surveys.pop(name, None)
            raise self._missing(name)
        ledger = self._ledgers.get(name)
        if ledger is None or ledger.consumer != consumer_name(name, group):
            ledger = self._ledgers[name] = Ledger(self.site, name, group)
        return ledger

    async def find(self, name: str) -> Ledger | None:
        """None for the default group while no reader has made it."""
        if name not in (await self.site.refresh()).groups and name == DEFAULT_GROUP:
            return None
        return self.known(name)

    async def get(self, name: str) -> Ledger:
        """The default group is made if it is missing."""
        return await self.find(name) or await self.for_reader(name)

    async def all(self) -> list[Ledger]:
        return [self.known(name) for name in (await self.site.refresh()).groups]

    async def views(self) -> list[Ledger | None]:
        """Those whom a limit binds: every group, or else the one that is yet to be made."""
        return [*await self.all()] or [None]

    async def census(self, ledger: Ledger | None) -> Census:
        name = ledger.name if ledger else None
        if name not in self._surveys or self._surveys[name].ledger is not ledger:
            self._surveys[name] = Survey(self.site, ledger)
        return await self._surveys[name].take()

    async def for_reader(self, name: str) -> Ledger:
        if name not in (await self.site.refresh()).groups:
            others = [each for each in await self.all() if each.name != name]
            passed = any([each.passed(await each.standing()) for each in others])
            if (passed or self.site.manifest.pruned) and name not in (
                await self.site.refresh()
            ).groups:
                raise NotFound(
                    f"{self.site.address} has no group {name!r}, and a new one might have missed "
                    "settled messages: name it in groups= from the start, or call add_group"
                )
        return await self.add(name, "earliest")

    async def add(self, name: str, start: Start, *, private: bool = False) -> Ledger:
        if name not in (await self.site.refresh()).groups:
            position, id = await self.site.locate(start), token_hex(6)
            await self.site.change(
                lambda manifest: manifest.groups.setdefault(
                    name, Group(id, max(position, manifest.floor), private=private)
                )
            )
        ledger = self.known(name)
        await ledger.standing()
        return ledger

    async def remove(self, name: str) -> None:
        await self.site.refresh()
        ledger = self.known(name)
        floor = 1
        if self.site.limits.retry_room:  # a topic, which kept events must not fill
            with suppress(LeaseLost):
                floor = (await ledger.standing()).floor

        def pop(manifest: Manifest) -> None:
            if manifest.groups.pop(name, None) and not manifest.groups:
                manifest.settled = floor

        await self.site.change(pop)
        await self.delete_consumer(ledger.consumer)
        bucket = self.site.bucket
        await bucket.stream.call("STREAM.PURGE", {"filter": f"{bucket.prefix}group.{ledger.id}.>"})

    async def set_paused(self, name: str, paused: bool) -> None:
        await self.get(name)
        await self.site.change(
            lambda manifest: setattr(self.entry(manifest, name), "paused", paused)
        )

    async def seek(self, name: str, to: Start) -> None:
        old = await self.get(name)
        census = await self.census(old)
        if census.in_flight:
            raise Unsupported(
                f"on NATS a seek makes the group's consumer anew, and readers of {name!r} hold "
                f"{census.in_flight} messages of the old one: settle them or stop the readers first"
            )
        position = await self.site.locate(to)

        def move(manifest: Manifest) -> None:
            group = self.entry(manifest, name)
            if (group.id, group.generation) == (old.id, old.generation):
                start, passed = max(position, manifest.floor), old.passed(census.standing)
                manifest.groups[name] = Group(
                    group.id, start, group.generation + 1, passed, group.paused, group.private
                )

        await self.site.change(move)
        start = self.known(name).start
        dead = [each for each in await old.dead() if each[2].generation <= old.generation]
        await old.notes.delete([each for each in dead if each[0] >= start])
        await self.known(name).standing()
        await self.delete_consumer(old.consumer)

    async def delete_consumer(self, consumer: str) -> None:
        await self.site.stream.call("CONSUMER.DELETE", consumer=consumer, allow=[NO_CONSUMER])

    def entry(self, manifest: Manifest, name: str) -> Group:
        if name not in manifest.groups:
            raise self._missing(name)
        return manifest.groups[name]

    def _missing(self, name: str) -> NotFound:
        return NotFound(f"{self.site.address} has no group {name!r}")
