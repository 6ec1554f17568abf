"""librdkafka's mock of a Kafka cluster, on loopback."""

import ctypes
import sys
from pathlib import Path

from rig import needs
from rig.waiting import DEADLINE

_PRODUCE, _TOO_LARGE = 0, 10


def serve():
    """Run in a child. It prints its brokers. Each line told to it makes one write too large."""
    import confluent_kafka

    folder = Path(confluent_kafka.__file__).parent
    [path] = [
        *folder.parent.glob("confluent_kafka.libs/librdkafka*"),
        *folder.glob(".dylibs/librdkafka*"),
    ]
    library = ctypes.CDLL(str(path))
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    client = library.rd_kafka_new(0, None, ctypes.create_string_buffer(512), ctypes.c_size_t(512))
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(ctypes.c_void_p(client), 3))
    print(library.rd_kafka_mock_cluster_bootstraps(cluster).decode())
    for _ in sys.stdin:
        library.rd_kafka_mock_push_request_errors(
            cluster, ctypes.c_int16(_PRODUCE), ctypes.c_size_t(1), _TOO_LARGE
        )
        print("will refuse")


def read_kafka(hosts, topic):
    kafka = needs.module("confluent_kafka")
    consumer = kafka.Consumer({"bootstrap.servers": hosts, "group.id": "test"})
    partitions = consumer.list_topics(topic, DEADLINE).topics[topic].partitions
    starts = [kafka.TopicPartition(topic, index, 0) for index in partitions]
    total = sum(consumer.get_watermark_offsets(start, DEADLINE)[1] for start in starts)
    consumer.assign(starts)
    records = consumer.consume(total, DEADLINE)
    consumer.close()
    return records
