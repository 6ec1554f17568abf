"""A queue on JetStream: a stream of messages, a consumer for each group, and a bucket."""
