"""Someone with full rights on the database edits it, and `verify` names what was done."""

import re
from pathlib import Path

import msgspec
import pytest
from shop_site import run

from execproof.anchoring.checkpoint import Checkpoint, sign_checkpoint
from execproof.anchoring.merkle import Frontier, leaf_hash
from execproof.audit import log_check, pages
from execproof.audit.proofs import verify_trace
from execproof.schemas.entries import Entry, leaf_data
from execproof.schemas.errors import EvidenceError
from execproof.schemas.events import link, run_message
from execproof.schemas.keys import SigningKey
from execproof.schemas.stored import LogRow, RunSignature
from execproof.sinks.tables import VIEWS, view_query

TABLES = "event_rows trace_rows violation_rows log_rows checkpoint_rows receipt_rows policy_rows".split()  # noqa: SIM905
MINE = "trace_id = '{t}'"


def update(change, where="seq = 4", table="event_rows"):
    return f"ALTER TABLE {table} UPDATE {change} WHERE {MINE} AND {where}"


def delete(where="1", table="event_rows"):
    return f"ALTER TABLE {table} DELETE WHERE {MINE} AND {where}"


def copy(changes, where, table="event_rows"):
    rows = f"SELECT * FROM pristine.{table} WHERE {MINE} AND {where}"
    return f"INSERT INTO {table} SELECT * REPLACE ({changes}) FROM ({rows})"


def move(old, new):
    return copy(f"{new} AS seq", f"seq = {old}")


TRACE_EDITS = {
    "edit an amount": ([update("content = replace(content, '900', '90')")], "event 4: its content"),
    "edit a verdict's inputs": ([update("detail = '{{}}'")], "event 4: its content"),
    "edit a verdict": ([update("verdict = 'ALLOW'")], "event 4: it is not the event"),
    "edit a tool": ([update("tool = 'lookup'")], "event 4: it is not"),
    "edit a time": ([update("time = time + 1")], "event 4: it is not"),
    "edit a time out of range": ([update("time = '1950-01-01'")], "event 4: its header is out of range"),
    "unblock a call": ([update("flags = 4")], "event 4: it is not"),
    "edit the last event": ([update("agent = 'other'", "seq = 6")], "event 6: it is not what key"),
    "lengthen a salt": ([update("salt = concat(salt, 'x')")], "event 4: its content"),
    "delete an event": ([delete("seq = 4")], "event 4: it is missing"),
    "delete the first event": ([delete("seq = 0")], "event 0: it is missing"),
    "delete and renumber": ([move(5, 4), move(6, 5), delete("seq = 6")], "event 3: it is not the event"),
    "insert an event": ([copy("7 AS seq, 7 AS position", "seq = 5")], "event 7: no writer signed"),
    "insert in the middle": ([move(6, 7), move(5, 6), move(2, 5)], "event 4: it is not the event"),
    "reorder events": ([move(2, 4), move(4, 2)], "event 1: it is not the event"),
    "duplicate a signed event": ([move(6, 7)], "event 7: it repeats"),
    "duplicate a trace": ([copy("started + 5 AS started", "1")], "started|event 0: it is there twice"),
    "cut the tail": ([delete("seq >= 5")], "event 5: it is missing: 7 events were sealed"),
    "strip the signature": ([update("signature = ''", "1")], "event 0: no writer signed"),
    "claim a recovery": ([update("recovered = 1", "1")], r"event \d: it is not what key"),
    "drop a trace's events": ([delete()], "all its events are missing|event 0: it is missing"),
    "blank a body": ([update("salt = '', detail = '', content = ''")], "event 4: .* no erasure"),
    "unsalt and rewrite": ([update("salt = '', content = '1'")], "event 4: it has content but no salt"),
    "change user_id": ([update("user_id = 'bob'")], "event 4: its column user_id"),
    "blank user_id": ([update("user_id = '', session = ''", "1")], "event 0: its column user_id"),
    "change session": ([update("session = 'x'", "seq = 1")], "event 1: its column session"),
    "hide a finding": ([update("findings = ''")], "event 4: it breaks refund_limit"),
    "reword a finding": (
        [
            update("findings = replace(findings, 'At most', 'About')"),
            update("reason = replace(reason, 'At most', 'About')", "1", "violation_rows"),
        ],
        "the findings are not those",
    ),
    "garble a finding": ([update("findings = '['")], "event 4: the row cannot be read"),
    "delete a violation": ([delete(table="violation_rows")], "event 4: its violation row .* is missing"),
    "unblock a violation": ([update("blocked = false", "1", "violation_rows")], "the column blocked"),
    "reassign a violation": ([update("user_id = 'bob'", "1", "violation_rows")], "the column user_id"),
    "invent a violation": ([copy("'x' AS id, 2 AS seq", "1", "violation_rows")], "event 2: .* no worker"),
    "double a violation": ([copy("'x' AS id", "1", "violation_rows")], "event 4: .* no worker found"),
    "reassign a trace": ([update("user_id = 'bob'", "1", "trace_rows")], "view traces has another user"),
    "recount a trace": ([update("events = 6", "1", "trace_rows")], "view traces counts 6"),
    "change a root": ([update("seal = (7, 1, 'ab', '')", "1", "trace_rows")], "another root or status"),
    "reopen a trace": ([update("seal = (0, 0, '', '')", "1", "trace_rows")], "another root or status"),
    "drop a policy": (["TRUNCATE TABLE policy_rows"], "event 2: the text of the policy set .* is missing"),
    "loosen a policy": (
        ["ALTER TABLE policy_rows UPDATE text = replace(text, '500', '999') WHERE 1"],
        "the text of policy set .* was changed",
    ),
}
OTHER_EDITS = {
    "hide a trace": ([delete(table="trace_rows")], "its row in the view traces is missing"),
    "invent a trace": ([copy("'ab' AS trace_id", "1", "trace_rows")], "trace ab: all its events are missing"),
    "drop a whole trace": (
        [delete(table=table) for table in TABLES[:3]],
        "all its events are missing, though the log's entry 1 seals it",
    ),
    "drop a trace and its seal": (
        [*(delete(table=table) for table in TABLES[:3]), "ALTER TABLE log_rows DELETE WHERE idx = 1"],
        "the log's entry 1 is missing",
    ),
    "edit a seal": (
        ["ALTER TABLE log_rows UPDATE statement = replace(statement, ':7,', ':4,') WHERE idx = 1"],
        "entry 1 was changed",
    ),
    "backdate the log": (["ALTER TABLE log_rows UPDATE logged = logged - 9 WHERE 1"], "entry 0 was changed"),
    "edit a node": (["ALTER TABLE log_rows UPDATE nodes = left(nodes, 32) WHERE idx = 1"], "entry 1 was"),
    "cut the log": (["ALTER TABLE log_rows DELETE WHERE idx = 2"], "rolled back: it had size 3"),
    "roll the store back": (
        [
            "ALTER TABLE log_rows DELETE WHERE idx = 2",
            "ALTER TABLE checkpoint_rows DELETE WHERE size = 3",
            "TRUNCATE TABLE receipt_rows",
        ],
        "rolled back: it had size 3, and now has 2",
    ),
    "empty the store": ([f"TRUNCATE TABLE {table}" for table in TABLES], "rolled back"),
    "mislabel a checkpoint": (
        ["INSERT INTO checkpoint_rows SELECT 1, note, time FROM checkpoint_rows WHERE size = 2"],
        "its first 1 entries are not those",
    ),
    "drop an anchored checkpoint": (["ALTER TABLE checkpoint_rows DELETE WHERE size = 3"], "was anchored"),
    "move a receipt": (
        ["INSERT INTO receipt_rows SELECT * REPLACE (1 AS size) FROM receipt_rows"],
        "receipt",
    ),
    "relabel a receipt": (["ALTER TABLE receipt_rows UPDATE kind = 'witness' WHERE 1"], "another anchor"),
    "filter a view": (
        [f"CREATE OR REPLACE VIEW events AS {view_query('events', 'execproof')} WHERE verdict != 'DENY'"],
        "the view events was redefined",
    ),
    "give a view a column of its own": (
        [
            "CREATE OR REPLACE VIEW events (trace_id String, verdict String ALIAS 'ALLOW')"
            f" AS {view_query('events', 'execproof')}"
        ],
        "the view events was redefined",
    ),
    "hide a violation behind bytes that read as its trace": (
        [update("trace_id = unhex(trace_id)", "1", "violation_rows")],
        "a text in violation_rows was replaced|violation row",
    ),
    "hide a user behind bytes that read as the id": (
        ["ALTER TABLE event_rows UPDATE user_id = unhex(user_id) WHERE user_id = '8812'"],
        "a text in event_rows was replaced",
    ),
    "drop a view": (["DROP VIEW violations"], "the view violations was dropped"),
    "swap a view for a table": (
        ["DROP VIEW traces", "CREATE TABLE traces (trace_id String) ENGINE = Memory"],
        "the view traces was redefined",
    ),
}


@pytest.fixture(scope="module")
def recorded(lasting_site):
    site = lasting_site
    site.target = [site.converse(user) for user in ("8812", "ann", "ann")][1]
    site.add_authority()
    site.export(site.target)
    site.edit("CREATE DATABASE pristine")
    site.edit(*(f"CREATE TABLE pristine.{name} ENGINE = Memory AS FROM {name} SELECT *" for name in TABLES))
    return site


@pytest.fixture
def restore(recorded):
    statements = []
    yield statements
    for name in {*re.findall(r"\w+_rows", " ".join(statements))}:
        recorded.edit(f"TRUNCATE TABLE {name}", f"INSERT INTO {name} SELECT * FROM pristine.{name}")
    for name in VIEWS if "VIEW" in " ".join(statements) else ():
        recorded.edit(
            f"DROP TABLE IF EXISTS {name}", f"CREATE VIEW {name} AS {view_query(name, 'execproof')}"
        )


@pytest.mark.parametrize("name", TRACE_EDITS | OTHER_EDITS)
def test_an_edit_is_named(recorded, restore, name):
    statements, named = (TRACE_EDITS | OTHER_EDITS)[name]
    restore += statements
    recorded.edit(*statements, t=recorded.target)
    with pytest.raises(EvidenceError, match=named):
        recorded.verify()
    if name in TRACE_EDITS:
        with pytest.raises(EvidenceError, match=named):
            verify_trace(recorded.store, recorded.target)


def test_a_trace_signed_again_with_another_key_fails(recorded, restore):
    restore += ["event_rows"]
    rows, head, key = recorded.store.events(MINE.format(t=recorded.target)), bytes(32), SigningKey(bytes(32))
    for row in rows:
        row.event.content, row.signed = row.event.content.replace(b"Only part", b"All"), None
        head = link(row.event, head)
    for signer, named in (
        (key, "event 0: .* not trusted"),
        (recorded.keyring.writer_key(), "not those that"),
    ):
        rows[-1].signed = RunSignature(0, signer.id, False, signer.sign(run_message(head, 0, False)))
        recorded.store.add_events(rows)
        with pytest.raises(EvidenceError, match=named):
            recorded.verify()


def test_a_log_signed_again_with_another_key_fails(recorded, restore):
    store, key, tree = recorded.store, SigningKey(bytes(32)), Frontier()
    restore += ["log_rows", "checkpoint_rows", "receipt_rows"]
    rows = []
    for row in store.log_rows("1"):
        entry = Entry.sign(row.entry.read(), key)
        nodes = tree.append(leaf_hash(leaf_data(row.logged, entry.digest())))
        rows.append(LogRow(row.index, row.offset, row.logged, entry, b"".join(nodes)))
    recorded.edit(*(f"TRUNCATE TABLE {name}" for name in restore))
    store.add_log_rows(rows)
    store.add_checkpoint(3, sign_checkpoint(Checkpoint(recorded.trust().origin, 3, tree.root()), key))
    with pytest.raises(EvidenceError, match="not signed by a trusted log key"):
        recorded.verify()


def test_two_checkpoints_of_one_size_show_a_fork(recorded, restore):
    restore += ["checkpoint_rows"]
    other = Checkpoint(recorded.trust().origin, 2, bytes(32))
    recorded.store.add_checkpoint(2, sign_checkpoint(other, recorded.keyring.log_key()))
    with pytest.raises(EvidenceError, match="forked: its first 2 entries"):
        recorded.verify()


def test_the_command_names_tampering_that_the_pipeline_would_trip_over(recorded, restore):
    restore += ["trace_rows", "event_rows"]
    recorded.edit(update("events = 9", "1", "trace_rows"), update("time = '1950-01-01'"), t=recorded.target)
    with pytest.raises(EvidenceError, match="event 4"):
        run("verify")


def test_the_command_does_not_mend_what_it_should_name(recorded, restore):
    restore += ["trace_rows", "violation_rows"]
    reopen = update("seal = (0, 0, '', '')", "1", "trace_rows")
    recorded.edit(delete(table="violation_rows"), reopen, t=recorded.target)
    with pytest.raises(EvidenceError, match="event 4: its violation row"):
        run("verify")
    assert recorded.store.log_size() == 3


@pytest.mark.parametrize(
    ("change", "undo", "named"),
    [
        ("RENAME TABLE violation_rows TO aside", "RENAME TABLE aside TO violation_rows", "dropped"),
        (
            "ALTER TABLE violation_rows RENAME COLUMN reason TO aside",
            "ALTER TABLE violation_rows RENAME COLUMN aside TO reason",
            "redefined",
        ),
    ],
)
def test_a_table_that_cannot_be_read_any_more_is_tampering(recorded, change, undo, named):
    recorded.edit(change)
    try:
        with pytest.raises(EvidenceError, match=f"the table violation_rows was {named}"):
            run("verify")
    finally:
        recorded.edit(undo)


def test_a_changed_file_is_tampering(recorded):
    recorded.edit("OPTIMIZE TABLE event_rows FINAL")
    folder = recorded.store.value(
        "SELECT path FROM system.parts WHERE active AND table = 'event_rows' AND database = 'execproof'"
    )
    whole = (file := Path(folder) / "data.bin").read_bytes()
    file.write_bytes(whole[:-5] + bytes([whole[-5] ^ 1]) + whole[-4:])
    try:
        with pytest.raises(EvidenceError, match="a file of the store was changed"):
            run("verify")
    finally:
        file.write_bytes(whole)


def test_the_restored_store_passes_whatever_the_page_size(recorded, monkeypatch):
    whole = recorded.verify()
    assert (whole.traces, whole.events, whole.violations, whole.totals, whole.pending) == (3, 21, 3, 6, 0)
    assert str(whole.level) == "timestamped"
    monkeypatch.setattr(pages, "PAGE_ROWS", 2)
    monkeypatch.setattr("execproof.sinks.store.PAGE_ROWS", 2)
    monkeypatch.setattr("execproof.sinks.store.PAGE_BYTES", 100)
    monkeypatch.setattr(log_check, "PAGE", 2)
    seen = []
    assert recorded.verify(progress=lambda *step: seen.append(step)) == whole
    assert len(seen) > 10
    assert seen[-1][0] == 3 + 21
    proof = verify_trace(recorded.store, recorded.target[:8])
    assert (len(proof.events), proof.pending, str(proof.level)) == (7, 0, "timestamped")
    assert msgspec.structs.astuple(proof.sealed.traces[0].seal)[:2] == (recorded.target, 7)
