"""Draining local queues to a broker: a message is acked here only once it is confirmed there."""
