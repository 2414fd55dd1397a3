"""Making signed runs, and reading a topic as an outside consumer would."""

import os
import time

from confluent_kafka import Consumer, KafkaError, TopicPartition

from execproof.schemas.events import NO_HASH, Event, Run, link, run_message
from execproof.schemas.kafka import Cluster

WHOLE_TRACE = (("start", "{}"), ("instruction", "hello"), ("answer", "hi"), ("end", ""))


def signed_runs(key, steps=WHOLE_TRACE, trace_id=None, per_run=1000):
    """One writer's `(kind, content)` steps, as signed runs."""
    trace_id, writer, previous = trace_id or os.urandom(16), os.urandom(8), NO_HASH
    runs = []
    for first in range(0, len(steps), per_run):
        events = []
        for position, (kind, content) in enumerate(steps[first : first + per_run], first):
            flags = 4 if kind in ("start", "action") else 0
            names = (kind, "tester", "lookup" if kind in ("action", "observation") else "", "")
            body = (os.urandom(16), b"", content.encode())
            events.append(Event(trace_id, writer, position, time.time_ns() // 1000, *names, flags, *body))
            previous = link(events[-1], previous)
        runs.append(Run(events, key.id, False, key.sign(run_message(previous, first, False))))
    return runs


def read_topic(settings, name):
    """Every message now in the topic, through a plain confluent-kafka consumer."""
    topic = settings.topic(name)
    options = {"group.id": "outsider", "enable.partition.eof": True, "enable.auto.commit": False}
    consumer = Consumer(Cluster.of(settings).for_confluent() | options | {"fetch.wait.max.ms": 10})
    try:
        unread = set(consumer.list_topics(topic, timeout=60).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, 0) for partition in unread])
        messages = []
        while unread:
            message = consumer.poll(60)
            if message.error():
                assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
                unread.discard(message.partition())
            else:
                messages.append(message)
        return messages
    finally:
        consumer.close()
