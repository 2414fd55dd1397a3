"""What honest trouble and dishonest signers look like to `verify`."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from services.anchor_peers import litewitness
from services.chain import Chain as Ethereum
from shop_site import new_chain, run

from execproof.anchoring.anchors import ethereum, witness
from execproof.anchoring.anchors.base import Level
from execproof.anchoring.anchors.receipts import read_receipt, write_receipt
from execproof.anchoring.anchors.registry import Registry
from execproof.anchoring.bundle import read_since, sign_document
from execproof.anchoring.checkpoint import verifier_key
from execproof.audit.proofs import verify_trace
from execproof.policies import replay
from execproof.schemas.entries import Entry, Notice
from execproof.schemas.errors import EvidenceError, InputError, Unavailable
from execproof.schemas.findings import to_datetime
from execproof.schemas.keys import SigningKey
from execproof.spool.chain import sign_runs
from execproof.streams import auditor
from execproof.streams.log import Sequencer


def test_a_forged_verdict_is_reported_by_the_worker_and_fails_offline(site):
    site.converse()
    honest, forged = site.claim_refund(400, key="a"), site.claim_refund(900, key="b")
    site.check(site.export(honest))
    flagged = site.store.select("SELECT trace_id, seq FROM violations WHERE policy_id LIKE '%mismatch'")
    assert list(flagged) == [(forged, 1)]
    named = f"trace {forged}, event 1: its verdict is forged"
    for bundle in (site.export(forged), site.export(forged, only={0})):
        with pytest.raises(EvidenceError, match=named):
            site.check(bundle)
    with pytest.raises(EvidenceError, match=named):
        verify_trace(site.store, forged)
    for check_store in (site.verify, lambda: run("verify")):
        with pytest.raises(EvidenceError, match=f"{named}.*--excuse {site.store.log_size()} "):
            check_store()
    with pytest.raises(EvidenceError, match=named):
        run("report", forged, "--out", "report.html")
    assert "The check failed" in Path("report.html").read_text()


def test_excusing_a_known_forgery_hides_no_new_one_and_no_tampering(site):
    site.converse()
    known = site.claim_refund(900, key="a")
    size = site.store.log_size()
    assert all(words in run("verify", "--excuse", size) for words in ("Verified", "FORGED", known))
    with pytest.raises(EvidenceError, match=known):
        site.verify(excuse=size - 1)
    new = site.claim_refund(900, key="b")
    with pytest.raises(EvidenceError, match=f"{new}, event 1: its verdict is forged"):
        site.verify(excuse=size)
    site.store.command(f"DELETE FROM event_rows WHERE trace_id = '{known}' AND seq = 0")
    for excuse in (0, site.store.log_size()):
        with pytest.raises(EvidenceError, match=f"{known}, event 0: it is missing"):
            site.verify(excuse=excuse)


def test_a_worker_that_looks_away_is_caught(site, monkeypatch):
    site.converse()
    monkeypatch.setattr(auditor._TraceJudge, "feed", lambda *_: {})
    forged, blocked = site.claim_refund(900), site.converse()
    for trace_id, named in (
        (forged, "event 1: its verdict is forged, and unreported"),
        (blocked, "leaves out"),
    ):
        with pytest.raises(EvidenceError, match=named):
            site.check(site.export(trace_id))
        with pytest.raises(EvidenceError, match=f"{trace_id}.*{named}"):
            site.verify()


def test_counter_totals_must_add_up_across_traces(site):
    site.converse()
    site.claim_refund(500)
    site.claim_refund(500, ordinal=2, total="500")
    site.claim_refund(100, ordinal=4, total="1400")  # the third was never recorded
    assert site.verify().total_gaps == 1
    low = site.claim_refund(500, ordinal=5, total="0")
    site.check(site.export(low))  # alone it holds
    with pytest.raises(EvidenceError, match=f"trace {low}, event 1: counter refunded"):
        site.verify()


def test_gaps_forks_late_events_and_strays_are_shown_and_are_no_tampering(site):
    gapped, forked, bridged = new_chain(), new_chain(), new_chain()
    first, _, third = (site.write(gapped, ("thought", text)) for text in "abc")
    opening, twin = site.write(forked, ("start", {})), new_chain(forked.trace_id.hex())
    twin.writer, twin.position, twin.head = forked.writer, forked.position, forked.head
    site.ingest([*first, *third, *opening, *site.write(forked, ("end", "")), *site.write(twin, ("end", "x"))])
    site.ingest(site.write(gapped, ("end", "")))

    (whole,) = site.write(bridged, ("start", {}), ("thought", "a"), ("end", ""))
    site.ingest([*sign_runs(whole.events[1:2], site.keyring.writer_key()), whole])
    sequencer, stray = (
        Sequencer(site.settings, site.store),
        Entry.sign(Notice("", {}, 0), SigningKey(bytes(32))),
    )
    sequencer.append([(sequencer.next_offset, time.time_ns() // 1000, stray)])

    report = site.verify()
    assert (report.traces, report.strays, dict(report.faults)) == (3, 1, {"gap": 1, "fork": 1})
    for chain, faults in ((gapped, ("gap",)), (forked, ("fork",)), (bridged, ())):
        assert site.check(site.export(chain.trace_id.hex())).traces[0].seal.faults == faults
    assert site.check(run("export", "--from", "2020-01-01")).strays == 1


def test_work_cut_short_at_any_write_is_pending(site, monkeypatch):
    site.converse()
    writes = ("add_traces", "add_violations", "add_log_rows", "mark_sealed", "add_checkpoint")
    for write in writes:
        trace_id = site.converse(store=False)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="cut"):
            patch.setattr(site.store, write, lambda *_: (_ for _ in ()).throw(OSError("cut")))
            site.access.catch_up()
        assert site.verify().pending == 7
        if write != "add_traces":
            proof = verify_trace(site.store, trace_id)
            assert (proof.pending, proof.level) == (7, None)
        site.access._driver = None
        site.access.catch_up()
        assert site.verify().pending == 0


def test_a_check_passes_while_agents_and_the_pipeline_write(site):
    with ThreadPoolExecutor(3) as pool:
        writing = [pool.submit(site.converse) for _ in range(6)]
        while not all(future.done() for future in writing):
            site.verify()
    assert site.verify().traces == len({future.result() for future in writing})


def test_a_kept_checkpoint_shows_a_rollback_and_then_a_fork(site):
    first = site.converse()
    Path("earlier.json").write_text(site.export(site.converse()))
    run("verify", "--save", "kept.txt")
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + Path("kept.txt").read_bytes().replace(b"\n", b"\r\n"))
    kept = read_since(Path("windows.txt"), site.trust())
    site.converse()
    assert "3 traces" in run("verify", "--since", "earlier.json")
    site.check(site.export(first, since=kept), since=kept)
    with pytest.raises(Unavailable, match="no proof from size 2"):
        site.check(site.export(first), since=kept)

    site.roll_back(1)
    assert "1 trace," in run("verify")  # nothing inside the home can show it
    with pytest.raises(EvidenceError, match="rolled back: it had size 2, and now has 1"):
        run("verify", "--since", "kept.txt")
    with pytest.raises(Unavailable, match="older, or the log was rolled back"):
        site.check(site.export(first), since=kept)
    site.converse()
    for attempt in (
        lambda: run("verify", "--since", "kept.txt"),
        lambda: site.export(first, since=kept),
        lambda: site.check(site.export(first), since=kept),
    ):
        with pytest.raises(EvidenceError, match="forked: it had another root at size 2"):
            attempt()
    with pytest.raises(InputError, match=r"shop\.yaml"):
        run("verify", "--since", "shop.yaml")


def test_an_anchor_that_is_read_back_shows_a_rollback_and_its_outage_is_no_tampering(site, monkeypatch):
    monkeypatch.setattr(ethereum, "POLL_SECONDS", 0)
    site.converse()
    site.converse()
    with pytest.raises(EvidenceError, match="only signed, and timestamped is required"):
        run("verify", "--require", "timestamped")
    run("trust", "--out", "earlier.json")
    with Ethereum() as chain:
        monkeypatch.setenv("ANCHOR_KEY", chain.account.key.hex())
        Registry(site.settings.home).add(ethereum.connect("chain", chain.url, "env:ANCHOR_KEY", 1, 50))
        run("anchor", "now")
        assert "witnessed." in run("verify", "--require", "WITNESSED")
        site.converse()
        assert "The first 2 of 3 entries are witnessed" in run("verify")
        run("verify", "--require", "witnessed", "--grace", 600)
        assert not site.verify().meets(Level.WITNESSED, time.time_ns() // 1000)
        with pytest.raises(EvidenceError, match="only signed"):  # an anchor that the auditor never pinned
            run("verify", "--require", "witnessed", "--grace", 600, "--trust", "earlier.json")
        site.roll_back(1)
        with pytest.raises(EvidenceError, match="anchor ethereum: the log was rolled back"):
            run("verify")
        run("trust", "--out", "trust.json")
        setting = (file := site.settings.home / "anchors" / "ethereum.json").read_text()
        file.write_text(setting.replace('"first_nonce": 0', '"first_nonce": 1'))  # past that checkpoint
        run("verify")
        with pytest.raises(EvidenceError, match="anchor ethereum: the log was rolled back"):
            run("verify", "--trust", "trust.json")
    with pytest.raises(Unavailable, match="could not rule out"):
        run("verify", "--require", "witnessed")
    assert "Verified" in run("verify", "--offline")
    site.edit("TRUNCATE TABLE violation_rows")
    with pytest.raises(EvidenceError, match="violation row"):
        run("verify")


@pytest.mark.peers
def test_a_witness_vouches_in_a_bundle_and_cannot_be_left_unasked(site, tmp_path, monkeypatch):
    registry, origin = Registry(site.settings.home), site.trust().origin
    pinned = ("--trust", "trust.json", "--require", "witnessed")
    with litewitness(tmp_path) as server:
        server.enroll(verifier_key(origin, site.keyring.log_key().public))
        registry.add(witness.connect("witness", server.url, server.key))
        run("trust", "--out", "trust.json")
        run("export", site.converse(), "--out", "proof.json")
        assert "witness.test" in run("verify", "proof.json", *pinned)
        document = json.loads(Path("proof.json").read_text())
        (checkpoint,) = document["checkpoints"]
        reply = read_receipt(checkpoint["receipts"][0].encode()).reply
        later = json.loads(site.export(site.converse()))
        run("verify", *pinned)
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="an old cosignature"):
            patch.setattr(witness, "FRESH", -witness.FRESH)
            run("verify", *pinned)

        # The operator passes the first cosignature off as one of the later checkpoint.
        key, (checkpoint,) = site.keyring.log_key(), later["checkpoints"]
        checkpoint["receipts"] = [
            write_receipt(site.trust().anchors[0], reply, checkpoint["note"], key).decode()
        ]
        del later["exporter"]
        with pytest.raises(EvidenceError, match="the receipt of anchor witness for size 2"):
            site.check(sign_document(later, key).decode())

        site.roll_back(1)  # to a checkpoint whose cosignature is still in the store
        with pytest.raises(EvidenceError, match="rolled back: size 2 was witnessed"):
            run("verify", *pinned)
    registry.retire("witness")
    assert "witness is retired" in run("verify")
    with pytest.raises(EvidenceError, match="only timestamped"):
        run("verify", *pinned)
    (registry.folder / "witness.json").unlink()
    with pytest.raises(Unavailable, match="this home does not have it"):
        run("verify", "--trust", "trust.json")


def test_a_home_that_was_replaced_does_not_verify_as_the_pinned_log(site):
    assert "Verified: 0 traces" in run("verify")
    with pytest.raises(Unavailable, match="holds nothing of the log"):
        run("verify", "--trust", Path(__file__).parent.parent / "fixtures" / "v1" / "trust.json")


def test_a_later_seal_does_not_launder_an_edit_into_a_bundle(site):
    first = new_chain()
    second, third = (new_chain(trace_id := first.trace_id.hex()) for _ in range(2))
    site.ingest([*site.write(first, ("end", "")), *site.write(second, ("end", "unwelcome"))])
    site.edit("ALTER TABLE event_rows DELETE WHERE seq = 1")
    site.ingest(site.write(third, ("start", {}), ("end", "")))
    with pytest.raises(EvidenceError, match="not those that the log's entry 0 sealed"):
        run("export", trace_id)


def test_a_period_holds_every_trace_sealed_in_it(site):
    def now():
        return to_datetime(time.time_ns() // 1000).isoformat()

    site.converse()
    start, inside, end = now(), [site.converse(), site.converse()], now()
    open_ended = site.check(run("export", "--from", start))
    site.converse()
    document = json.loads(run("export", "--from", start, "--to", end))
    for verified in (open_ended, site.check(document)):
        assert [trace.trace_id for trace in verified.traces] == inside
        assert verified.traces[0].events[4].outcome == replay.RECOMPUTED
    assert site.check(run("export", "--to", "2020-01-01")).traces == []
    assert len(site.check(run("export", "--to", now()[:10])).traces) == 4

    del document["exporter"]
    traces, entries = document["traces"], document["entries"]
    for change, named in (
        ({"traces": traces[1:]}, f"trace {inside[0]} is sealed in the log, but is left out"),
        ({"traces": traces[1:], "entries": [entries[0], *entries[2:]]}, "entry 1 is left out"),
        ({"traces": traces[1:], "entries": entries[2:]}, "entry 0 is left out"),
        ({"traces": traces[:1], "entries": entries[:2]}, "no entry of the log closes the period"),
        ({"period": document["period"] | {"start": "2020-01-01T00:00:00.000000Z"}}, "is left out"),
    ):
        with pytest.raises(EvidenceError, match=named):
            site.check(sign_document(document | change, site.keyring.log_key()).decode())
    for words in (("--from", "yesterday"), ("--from", end, "--to", start), (inside[0], "--from", start), ()):
        with pytest.raises(InputError):
            run("export", *words)
