import json
from collections import Counter
from subprocess import CalledProcessError

import pytest
from in_process import command
from services.certificates import openssl
from services.observing import partitions_of, wait_sealed
from services.processes import wait_until
from services.records import read_topic

from execproof.audit.store_check import verify_store
from execproof.schemas.wire import decode_violation

pytestmark = pytest.mark.kafka

# Times, salts and the roots over them are new in each import.
ROWS = """SELECT * FROM (
    SELECT toString((trace_id, seq, kind, agent, session, user_id, tool, verdict,
        cityHash64(params, result, text))) AS row FROM events
    UNION ALL SELECT toString((trace_id, seq, policy_id, effect, blocked, tool, session, id)) FROM violations
    UNION ALL SELECT toString((trace_id, agent, session, user_id, events, status)) FROM traces
) ORDER BY row"""


def test_two_workers_store_what_the_embedded_driver_stores(
    cluster, start_worker, authority, shared, cli, tmp_path
):
    files = sorted((shared / "data" / "traces").glob("*retail*"))
    job = ["import", *files, "--policies", shared / "policies" / "retail.yaml"]
    workers = [start_worker(EXECPROOF_ANCHOR_SECONDS="0.5") for _ in range(2)]
    embedded = {"EXECPROOF_KAFKA": "", "EXECPROOF_CLICKHOUSE": "", "EXECPROOF_HOME": tmp_path / "embedded"}
    cli(*job, env=embedded)
    expected = [row["row"] for row in json.loads(cli("query", ROWS, "--format", "json", env=embedded).stdout)]
    command("anchor", "add", "rfc3161", authority.url, "--root", authority.ca)
    wait_until(lambda: {len(partitions_of(each)) for each in workers} == {2, 3}, "a shared group")

    cli(*job)
    assert not list((cluster.home / "spool").glob("*-*")), "import returned before Kafka had everything"
    store = wait_sealed(cluster, traces=215)
    assert [row for (row,) in store.select(ROWS)] == expected
    assert store.value("SELECT count() FROM events WHERE kind = 'action'") == 1660
    published = Counter(
        decode_violation(each.value()).policy_id for each in read_topic(cluster, "violations")
    )
    assert published == {"confirm_first": 24, "items_change_once": 9, "identify_first": 1}

    checkpoint = store.latest_checkpoint()
    wait_until(lambda: store.receipts(f"size = {checkpoint.size}"), "the worker's timestamp")
    assert verify_store(store).traces == 215
    command("anchor", "export", "--out", "anchored")
    note = tmp_path / "anchored" / "checkpoint.txt"
    check = ("ts", "-verify", "-data", note, "-in", "anchored/rfc3161.tsr", "-CAfile", authority.ca)
    assert note.read_text().splitlines()[1] == str(checkpoint.size)
    assert b"Verification: OK" in openssl(*check)
    note.write_text(note.read_text().replace(f"\n{checkpoint.size}\n", "\n1\n"))
    with pytest.raises(CalledProcessError):
        openssl(*check)
