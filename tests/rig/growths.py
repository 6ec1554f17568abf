"""Topics whose keys have moved, and a check that each key has kept its order."""

from stowq import Item

KEYS = [f"k{n}" for n in range(12)]


def publish_round(topic, number):
    """Give every key the value `number`."""
    topic.publish_many([Item(number, key=key) for key in KEYS])


def grow_through(topic, counts, first=0):
    """A round, and one more after growing to each of `counts`. Returns the next round's number."""
    publish_round(topic, first)
    for number, count in enumerate(counts, start=first + 1):
        topic.configure(partitions=count)
        publish_round(topic, number)
    return first + len(counts) + 1


def assert_in_order(pairs, rounds):
    """These keys and values are those of so many rounds, each once and in its key's order."""
    __tracebackhide__ = True
    found = {}
    for key, value in pairs:
        found.setdefault(key, []).append(value)
    assert found == {key: list(range(rounds)) for key in KEYS}


def read_all(topic, group="check"):
    """What a new group gets, as keys and values. It takes the partitions in turns."""
    pairs, count = [], sum(each.count for each in topic.stats().partitions)
    with topic.consumer(group) as consumer:
        while len(pairs) < count and (event := consumer.recv(30)):
            pairs.append((event.key, event.value))
    return pairs
