"""Reading a stream to its end while others write to it."""

import asyncio

from rig.queues import fill, take_several
from stowq.nats._client.pulls import Scan


def test_stats_end_though_a_reader_gives_messages_back_as_fast_as_they_are_read(
    url, opened, monkeypatch
):
    queue, other = opened(url), opened(url)
    fill(other, range(140))
    held = take_several(other.reader(), 140)
    for _ in range(20):
        held.pop().release(delay=3600)
    page = Scan.page

    async def page_after_a_release(scan):
        if held:
            await asyncio.to_thread(held.pop().release, delay=3600)
        return await page(scan)

    monkeypatch.setattr(Scan, "page", page_after_a_release)
    stats = queue.stats()
    assert held, "it went on for as long as there were changes"
    assert (stats.delayed, stats.in_flight) == (140 - len(held), len(held))
