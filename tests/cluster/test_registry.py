"""The registry here is a stand-in for the few calls of Confluent's REST API that the client makes."""

import json
import re
import threading
from base64 import b64encode
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import fastavro
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from fastavro.read import SchemaResolutionError
from fastavro.utils import generate_many
from services.processes import free_ports
from services.records import read_topic, signed_runs

from execproof.schemas import wire
from execproof.schemas.errors import Unavailable
from execproof.schemas.keys import SigningKey
from execproof.schemas.publisher import Publisher

RELEASED = sorted((Path(__file__).parent / "released_schemas").glob("*/*.avsc"))


class Registry(BaseHTTPRequestHandler):
    def do_POST(self):
        subject, _, register = self.path.partition("?")[0].removeprefix("/subjects/").partition("/")
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["schema"]
        known = self.server.schemas
        if self.headers["Authorization"] != f"Basic {b64encode(b'me:p@ss').decode()}":
            return self.answer(401, error_code=401, message="Unauthorized")
        if register:
            known.append((subject, schema))
        if (subject, schema) not in known:
            return self.answer(404, error_code=40401, message="Subject not found")
        return self.answer(
            200, id=100 + known.index((subject, schema)), subject=subject, schema=schema, version=1
        )

    def do_GET(self):
        if asked := re.match(r"/schemas/ids/(\d+)", self.path):
            return self.answer(200, schema=self.server.schemas[int(asked[1]) - 100][1])
        return self.answer(404, error_code=404, message="Not found")

    def answer(self, status, **body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def registry():
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        server.schemas, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.kafka
def test_confluents_deserializer_reads_what_was_published(kafka, registry):
    settings = replace(kafka, schema_registry=f"http://me:p%40ss@{registry.address}")
    for _ in range(2):
        Publisher(settings).runs(signed_runs(SigningKey(bytes(32))))
    assert [subject for subject, _ in registry.schemas] == [f"{kafka.topic('events')}-value"]
    deserialize = AvroDeserializer(SchemaRegistryClient({"url": f"http://{registry.address}"}))
    messages = read_topic(kafka, "events")
    assert len(messages) == 2
    for message in messages:
        assert message.value()[:5] == b"\0\0\0\0\x64"
        run = deserialize(message.value(), SerializationContext(message.topic(), MessageField.VALUE))
        assert run["events"][1]["content"] == "hello"
        assert wire.decode_run(message.value()).signature == run["signature"]


@pytest.mark.kafka
def test_a_registry_that_refuses_stops_publishing(kafka, registry):
    settings = replace(kafka, schema_registry=f"http://me:hunter2@{registry.address}")
    with pytest.raises(Unavailable, match=r"schema registry at .*Unauthorized") as refusal:
        Publisher(settings).runs(signed_runs(SigningKey(bytes(32))))
    assert "hunter2" not in str(refusal.value)
    away = replace(kafka, schema_registry=f"http://127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(Unavailable, match="schema registry at"):
        Publisher(away).runs(signed_runs(SigningKey(bytes(32))))


def check_readable(writer, reader):
    for datum in generate_many(without_logical_types(writer), 5):
        written = BytesIO()
        fastavro.schemaless_writer(written, without_logical_types(writer), datum)
        written.seek(0)
        fastavro.schemaless_reader(written, without_logical_types(writer), without_logical_types(reader))


def without_logical_types(schema):
    """Random longs are not all dates."""
    return json.loads(json.dumps(schema).replace("logicalType", "x-logicalType"))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_todays_schemas_are_fully_compatible_with_every_released_one(path):
    released, current = json.loads(path.read_text()), json.loads(wire.schema_text(path.stem))
    check_readable(released, current)
    check_readable(current, released)
    broken = current | {"fields": [*current["fields"], {"name": "no_default", "type": "int"}]}
    with pytest.raises(SchemaResolutionError):
        check_readable(released, broken)


def test_every_schema_has_a_released_copy():
    assert {path.stem for path in RELEASED} == wire.SCHEMA_IDS.keys()
