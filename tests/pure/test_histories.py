"""After any history, written by either implementation, both find the same queue."""

import random
from contextlib import suppress
from datetime import UTC, datetime

import pytest

import stowq
import stowq.pure
from rig.implementations import (
    IMPLEMENTATIONS,
    copy,
    damage,
    deliveries,
    fields,
    places,
    tenant_counts,
    totals,
)
from rig.sizes import FULL

GROUPS = ["a", "b"]
FAR = 10**6
LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)
KEYS = {"key": [None, None, "k1", "k2", "ключ"]}
URGENCY = {"priority": [0, 0, 0, 1, -100], "expires": [None] * 6 + [FAR, LONG_AGO]}
TENANTS = {"tenant": [None, "t1", "t1", "t2", "жилец"]}
# What a history's messages draw from. The format leaves the turn of a tenant that waits for a key a
# little open, so with "everything" only the order within each key is compared.
CHOICES = {
    "keys": KEYS,
    "priorities": KEYS | URGENCY,
    "tenants": TENANTS | URGENCY,
    "everything": KEYS | TENANTS | URGENCY,
}


def value(rng, choices):
    body = rng.choice([b"", rng.randbytes(20), b"\xf7" * 300, {"n": rng.random()}, "text" * 50])
    return stowq.Item(
        body,
        headers=rng.choice([None, {"h": "é"}]),
        delay=rng.choice([None] * 8 + [FAR, 1e-6]),
        dedup_id=rng.choice([None] * 20 + ["d1", "d2"]),
        **{name: rng.choice(values) for name, values in choices.items()},
    )


def act(queue, rng, choices, steps):
    """Leaves some messages held. Returns their readers."""
    retry = stowq.Retry(attempts=3, delay=0)
    readers = [
        queue.reader(group, retry=retry, on_dead=on_dead)
        for group in GROUPS
        for on_dead in ("continue", "hold_key")
    ]
    held, positions = [], [0]

    def settle(call):
        if held:
            call(held.pop(rng.randrange(len(held))))

    def batch():
        return rng.choice(readers).recv_many(rng.randint(1, 6), timeout=0)

    def dead(group):
        return rng.choice([letter.position for letter in queue.dead_letters(group)] or [2**40])

    actions = [
        *[lambda: positions.extend(queue.enqueue_many([value(rng, choices) for _ in range(4)]))]
        * 2,
        lambda: positions.extend(queue.enqueue_many([b"plain"] * 3)),
        *[lambda: held.extend(batch())] * 3,
        lambda: rng.choice([(taken := batch()).ack, taken.nack, taken.release])(),
        *[lambda: settle(lambda message: message.ack())] * 3,
        lambda: settle(lambda message: message.nack("no", delay=rng.choice([None, None, FAR]))),
        lambda: settle(lambda message: message.release(delay=rng.choice([0, 0, 0, FAR]))),
        lambda: settle(lambda message: message.reject(ValueError("bad"))),
        lambda: rng.random() < 0.3 and queue.sync(),
    ]
    if "tenant" in choices:
        rates, concurrencies = [None, None, "30/d"], [None, 1, 3]
        actions.append(
            lambda: queue.limit_tenants(
                rate=rng.choice(rates), concurrency=rng.choice(concurrencies), group="b"
            )
        )
    if isinstance(queue, stowq.Queue):
        actions += [
            lambda: queue.cancel(rng.choice(positions[-12:]), group=rng.choice(GROUPS)),
            lambda: queue.retry_dead([dead(group := rng.choice(GROUPS))], group=group),
            lambda: queue.drop_dead([dead(group := rng.choice(GROUPS))], group=group),
            lambda: queue.replace_dead(dead(group := rng.choice(GROUPS)), "mended", group=group),
            lambda: rng.random() < 0.2 and queue.seek(rng.choice(positions), group="a"),
            lambda: settle(lambda message: message.extend(FAR)),
        ]
    for _ in range(steps):
        with suppress(stowq.LeaseLost, stowq.NotFound):
            rng.choice(actions)()
    return readers


def view(open_queue, path, by_key):
    with open_queue(path, durability="process") as queue:
        found = {"groups": queue.groups, "options": queue.options}
        found["records"] = list(map(fields, queue.replay()))
        lines = {it["position"]: it["key"] or str(it["position"]) for it in found["records"]}
        for group in GROUPS:
            reader = queue.reader(group)
            found[group, "stats"] = totals(queue, group), places(queue, group)
            found[group, "tenants"] = tenant_counts(queue, group)
            found[group, "dead"] = [
                (fields(letter), letter.attempts, len(letter.failures))
                for letter in queue.dead_letters(group)
            ]
            found[group, "deliveries"] = deliveries(reader, "position")
            if by_key:
                found[group, "deliveries"].sort(key=lambda pair: lines[pair[0]])
            found[group, "stats after"] = totals(queue, group), places(queue, group)
    assert damage(path) == []
    return found


@pytest.mark.parametrize("choices", CHOICES)
@pytest.mark.parametrize("seed", range(40 if FULL else 2))
def test_both_find_the_same_queue_after_taking_turns_with_it(seed, choices, tmp_path):
    rng, path = random.Random(seed), tmp_path / "0"
    options = {"items_per_section": 25, "compression": rng.choice([None, 1]), "keep": FAR}
    for turn in range(1, 5):
        writing = list(IMPLEMENTATIONS.values())[(seed + turn) % 2]
        with writing(path, groups=GROUPS, durability="process", **options) as queue:
            readers = act(queue, rng, CHOICES[choices], 100)
            if killed := rng.random() < 0.6:
                queue.sync()
                path = copy(path, tmp_path / str(turn))
        del readers
        rust, pure = (
            view(
                open_queue, copy(path, tmp_path / f"{turn}-{name}"), by_key=choices == "everything"
            )
            for name, open_queue in IMPLEMENTATIONS.items()
        )
        for part in rust:
            assert pure[part] == rust[part], f"{part}, {turn=}, {writing=}, {killed=}"
