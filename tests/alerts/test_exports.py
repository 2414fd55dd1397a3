import gzip
import json
import re
import time
from dataclasses import replace
from pathlib import Path

import pytest
from alerts.alerting import Receiver, refund, running
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from services.processes import Process, free_ports, wait_until

from execproof import Guard, InputError
from execproof.sinks.otlp import MAX_BODY_BYTES
from execproof.streams.access import StoreAccess, open_store
from execproof.streams.exporter import Exporter

DASHBOARD = Path(__file__).parents[2] / "examples" / "grafana" / "execproof.json"

pytestmark = pytest.mark.usefixtures("quick")


def seal(settings):
    Guard(None).flush()
    with StoreAccess.shared(settings) as access:
        access.catch_up()


def received(receiver):
    """Each accepted record's attributes, with its body."""
    requests = (
        ExportLogsServiceRequest.FromString(gzip.decompress(each.body)) for each in receiver.accepted()
    )
    return [
        {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in record.attributes}
        | {"body": record.body.string_value}
        for request in requests
        for record in request.resource_logs[0].scope_logs[0].log_records
    ]


def kinds(receiver):
    return [record["execproof.kind"] for record in received(receiver)]


def test_each_event_is_exported_once_across_seals_outages_pages_and_restarts(embedded, tmp_path, monkeypatch):
    monkeypatch.setattr("execproof.sinks.store.PAGE_ROWS", 2)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20abc, X-Scope-OrgID=shop")
    with Receiver(503, 413) as receiver, Guard(None).trace() as long:
        settings = replace(embedded, otlp=receiver.url)
        refund(tmp_path, 900)
        seal(settings)
        with running(Exporter(settings)):
            wait_until(lambda: len(kinds(receiver)) == 5, "the first export")
        assert kinds(receiver) == ["start", "start", "action", "violation", "end"]
        long.thought("é" * MAX_BODY_BYTES)
        seal(settings)
        with running(Exporter(settings)):
            wait_until(lambda: "thought" in kinds(receiver), "the late event")
    *earlier, late = received(receiver)
    assert len(earlier) == 5 and late["log.record.uid"] == f"{long.id}.1"
    assert (late["body"], late["execproof.cut_from_bytes"]) == (
        "é" * (MAX_BODY_BYTES // 2),
        2 * MAX_BODY_BYTES,
    )
    request = receiver.requests[0]
    assert (request.path, request.headers["authorization"]) == ("/T0/secret-path/v1/logs", "Bearer abc")


def test_content_can_be_left_out_and_a_refused_batch_blocks_nothing(embedded, tmp_path, caplog):
    with (
        Receiver(400) as receiver,
        running(Exporter(replace(embedded, otlp=f"{receiver.url}?content=False"))),
    ):
        refund(tmp_path, 111)
        seal(embedded)
        wait_until(lambda: "refused 4 of 4 records" in caplog.text, "the refusal")
        refund(tmp_path, 222)
        seal(embedded)
        wait_until(receiver.accepted, "the next export")
    assert [record["body"] for record in received(receiver)] == [
        "start",
        "action refund",
        "observation refund",
        "end",
    ]


@pytest.mark.parametrize("setting", ["collector:4318", "grpc://127.0.0.1", "http://127.0.0.1?contents=false"])
def test_a_wrong_setting_is_refused(embedded, setting):
    with pytest.raises(InputError, match="the otlp setting"):
        Exporter(replace(embedded, otlp=setting))


@pytest.mark.kafka
def test_a_worker_in_a_cluster_exports_and_alerts(real_broker, start_worker, tmp_path):
    with Receiver() as logs, Receiver() as slack:
        channels = json.dumps({"risk-channel": {"slack": slack.url}})
        worker = start_worker(EXECPROOF_OTLP=logs.url, EXECPROOF_CHANNELS=channels)
        trace_id = refund(tmp_path, 900)
        worker.wait_until(lambda: slack.accepted() and "end" in kinds(logs), "both were delivered")
        assert worker.terminate() == 0
    assert kinds(logs) == ["start", "action", "violation", "end"]
    assert trace_id in json.loads(slack.requests[0].body)["text"]


@pytest.mark.peers
def test_the_collectors_own_receiver_reads_the_export(embedded, tmp_path):
    (port,) = free_ports(1)
    collector = Process(["otlplogs", f"127.0.0.1:{port}"], tmp_path / "collector.log").start()
    try:
        collector.wait_for_port(port)
        trace_id = refund(tmp_path, 900)
        seal(embedded)
        with running(Exporter(replace(embedded, otlp=f"http://127.0.0.1:{port}"))):
            collector.wait_until(lambda: collector.output().endswith("\n"), "it printed the logs")
    finally:
        collector.kill()
    (logs,) = json.loads(collector.output())["resourceLogs"]
    assert logs["resource"]["attributes"] == [{"key": "service.name", "value": {"stringValue": "execproof"}}]
    _, action, violation, _ = records = logs["scopeLogs"][0]["logRecords"]
    assert {record["traceId"] for record in records} == {trace_id}
    assert json.loads(action["body"]["stringValue"]) == {"amount": 900}
    assert abs(int(action["timeUnixNano"]) / 1e9 - time.time()) < 600
    assert (violation["eventName"], violation["severityText"]) == ("execproof.violation", "WARN")
    facts = {pair["key"]: pair["value"] for pair in violation["attributes"]}
    assert facts["execproof.policy_id"] == {"stringValue": "refund_limit"}
    assert (facts["execproof.blocked"], facts["user.id"]) == ({"boolValue": True}, {"stringValue": "u1"})


def panels(store, start, end):
    """Each panel's rows, with the macros expanded as Grafana's ClickHouse plugin documents."""
    macros = {
        r"\$__timeFilter\((\w+)\)": rf"\1 >= toDateTime({start}) AND \1 <= toDateTime({end})",
        r"\$__timeInterval\((\w+)\)": r"toStartOfInterval(toDateTime(\1), INTERVAL 60 second)",
        r"\$\{database\}": "execproof",
    }
    rows = {}
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        (sql,) = (target["rawSql"] for target in panel["targets"])
        for macro, expansion in macros.items():
            sql = re.sub(macro, expansion, sql)
        rows[panel["title"]] = [tuple(row) for row in store.select(sql)]
    return rows


def test_the_grafana_queries_count_what_happened_in_the_chosen_time(embedded, tmp_path):
    now = int(time.time())
    refund(tmp_path, 100)
    trace_id = refund(tmp_path, 900)
    with open_store(embedded) as store:
        found, earlier = panels(store, now - 3600, now + 3600), panels(store, now - 7200, now - 3600)
    assert all(rows in ([], [(0,)]) for rows in earlier.values())
    assert sorted(row[1:] for row in found.pop("Calls by verdict")) == [("ALLOW", 1), ("DENY", 1)]
    assert [row[1:] for row in found.pop("Violations by policy")] == [("refund_limit", 1)]
    assert [row[-1] for row in found.pop("Latest violations")] == [trace_id]
    assert found == {
        "Calls": [(2,)],
        "Blocked calls": [(1,)],
        "Traces with faults": [(0,)],
        "Rejected records": [(0,)],
        "Tools": [("support", "refund", 2, 1, 0)],
        "Users with most violations": [("u1", 1, 1)],
    }
