"""What the brokers for Celery and Dramatiq share: a directory of queues, and values beside them."""
