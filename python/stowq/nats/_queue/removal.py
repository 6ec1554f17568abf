"""Deleting a queue from the server, with what it has in the bucket."""

from stowq.nats._client.address import Address
from stowq.nats._client.namespace import STREAM_PREFIX, Namespace, marker_key
from stowq.nats._client.stream import NO_STREAM, Stream
from stowq.nats._queue.storage import DESCRIPTION, Manifest


async def purge_keys(namespace: Namespace, *patterns: str) -> None:
    bucket = namespace.bucket
    requests = [
        bucket.stream.api_request("STREAM.PURGE", {"filter": bucket.prefix + pattern})
        for pattern in patterns
    ]
    await bucket.stream.calls(requests)


async def delete_queue(namespace: Namespace, address: Address) -> None:
    """It can be repeated, and run in several processes at once."""
    stream = Stream(namespace.connection, STREAM_PREFIX + address.token)
    [info] = await stream.calls([stream.api_request("STREAM.INFO")], [NO_STREAM])
    keys = [marker_key(address.name)]
    if (description := info.get("config", {}).get("description", "")).startswith(DESCRIPTION):
        key = f"queue.{description.removeprefix(DESCRIPTION)}"
        manifest = await namespace.bucket.load(key, Manifest) or Manifest()
        groups = [f"group.{group.id}.>" for group in manifest.groups.values()]
        # Also before, since only the stream leads to them, and dead letters can be large.
        await purge_keys(namespace, *groups, *keys)
        await stream.calls([stream.api_request("STREAM.DELETE")], [NO_STREAM])
        keys += [*groups, key, f"{key}.>"]
    await purge_keys(namespace, *keys)
