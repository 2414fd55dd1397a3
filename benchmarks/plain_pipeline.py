"""The baseline of pipeline.py: the same packages, used as their manuals suggest.

Each event is one Faust record with its own signature. It is decoded, verified, hashed and inserted in
batches of rows. There are no chains, policies, trees or seals, so it does less than a worker.
"""

import os

import faust
import uvloop
from faust.serializers import codecs

from execproof.schemas.kafka import Cluster
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import load_settings
from execproof.schemas.wire import decode_run
from execproof.sinks.database import Database
from execproof.streams.core import check_run

TABLE = """CREATE TABLE plain (
    trace_id String, position UInt64, time Int64, kind LowCardinality(String), agent LowCardinality(String),
    tool LowCardinality(String), verdict LowCardinality(String), detail String CODEC(ZSTD),
    content String CODEC(ZSTD), hash FixedString(32), signature String
) ENGINE = ReplacingMergeTree ORDER BY (trace_id, position)"""


class Avro(codecs.Codec):
    def _loads(self, value):
        return decode_run(value)


async def main():
    settings = load_settings()
    database, keys = Database(settings), Keyring(settings.home).accepted_writers()
    database.command(TABLE)
    context = database.client.create_insert_context("plain", settings={"async_insert": 0})
    codecs.register("avro", Avro())
    app = faust.App(
        settings.topic("plain"),
        broker=f"kafka://{Cluster.of(settings)}",
        broker_session_timeout=300,
        broker_request_timeout=300,
        datadir=settings.home,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,
    )

    @app.agent(app.topic(settings.topic("events"), key_serializer="raw", value_serializer="avro"))
    async def store(stream):
        stored = 0
        async for runs in stream.take(1000, within=0.2):
            rows = []
            for run in runs:
                (digest,), (e,) = check_run(run, keys), run.events
                names = (e.kind, e.agent, e.tool, e.verdict)
                rows.append(
                    (e.trace_id.hex(), e.position, e.time, *names, e.detail, e.content, digest, run.signature)
                )
            database.client.insert(data=rows, context=context)
            stored += len(rows)
            os.write(1, f"stored {stored}\n".encode())

    await app.start()
    os.write(1, b"stored 0\n")
    await app.wait_until_stopped()


if __name__ == "__main__":
    uvloop.run(main())
