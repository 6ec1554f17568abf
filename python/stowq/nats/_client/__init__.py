"""JetStream, as far as stowq needs it, on one nats-py connection for each process.

nats-py connects, signs in and speaks the protocol. Its `JetStreamManager` reads a stream's or a
consumer's state, purges, and makes and deletes consumers: see `Stream.api`. The rest of its
JetStream layer is not used, for these reasons.

- Publishing, acks and reading single messages: they go in bulk, with one future and no timer for
  up to 2,048 requests. Each is also sent again until it is answered, and nats-py has no retries.
- Pulls: `fetch` returns neither the status that ended a pull nor, until the next call, a message
  that comes after it gave up. That one would be held with nobody to renew or release it.
- The key-value store: after a lost reply, `update` cannot tell its own write from a rival's. `get`
  may be answered by a replica that lags, and the compare-and-set is not safe on a 2.9 cluster.
- Making and updating streams, and the account's usage: nats-py's classes drop the fields that they
  do not know, so an update would erase an operator's newer settings.
- Listing streams and consumers: nats-py fetches the whole state of each, and names are enough.
- A scan's ephemeral consumer: it is asked for once, with no retry, since single reads can go on.
- Reconnecting: nats-py would then send acks from its buffer, after their holds have ended.
"""
