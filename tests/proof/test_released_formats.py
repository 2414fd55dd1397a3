"""Evidence that a release wrote must verify for ever. The keys in the fixtures protect nothing."""

import json
import shutil
import struct
import tarfile
from base64 import b64decode
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path

import pytest
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from policy_helpers import attempt
from shop_site import run

from execproof import Denied, Guard
from execproof.anchoring.bundle import verify_bundle, verify_file
from execproof.anchoring.trust import Trust
from execproof.audit.store_check import verify_store
from execproof.gateway.span_recorder import SpanRecorder
from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import load_settings
from execproof.streams.access import StoreAccess, open_store

V1 = Path(__file__).parent.parent / "fixtures" / "v1"
FLAGS = ["blocked", "imported", "json", "failed", "digest", "untimed", "whole", "critical"]


def test_bundles_of_version_1_verify():
    trust = Trust.read(V1 / "trust.json")
    single, period = (verify_file(V1 / name, trust) for name in ("bundle.json", "period.json"))
    assert (str(single.level), str(period.level)) == ("timestamped", "timestamped")
    assert [checked.outcome for checked in single.traces[0].events].count("recomputed") >= 2
    assert [trace.erased for trace in period.traces] == [7, 0]


def unpack(fixture, home):
    with tarfile.open(fixture / "home.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # it came in Python 3.11.4
        archive.extractall(home.parent)
    return home


@pytest.fixture
def old_home(home):
    return unpack(V1, home)


def test_a_home_of_version_1_is_opened_extended_and_verified(old_home):
    """Its spool holds a request for approval, signed, and ann's second refund, unsigned."""
    settings, pinned = load_settings(), ("--trust", V1 / "trust.json")
    assert Trust.of_home(settings) == Trust.read(V1 / "trust.json")
    with StoreAccess.shared(settings) as access, access.use() as store:
        before = verify_store(store)
        assert (before.traces, before.erased, str(before.level)) == (2, 7, "timestamped")
        access.catch_up()
        assert verify_store(store).faults == {"recovered": 1, "unfinished": 1}

        guard = Guard(V1 / "shop.yaml", agent="support")
        refund = guard.tool(lambda order, amount: "refunded", name="refund")
        close_account = guard.tool(lambda account: "closed", name="close_account", wait=False)
        (waiting,) = guard.approvals.pending()
        guard.approvals.approve(waiting.id, "risk-desk")
        with guard.trace(user={"id": "ann"}) as trace:
            with pytest.raises(Denied):
                refund("9", 281)  # 320 of her 600 are counted
            refund("9", 280)
            with guard.resume(waiting.id):
                assert close_account("a1") == "closed"
        guard.flush()

        said = run("verify", *pinned, "--since", V1 / "period.json")
        assert "Verified: 5 traces" in said
        assert not any(trouble in said for trouble in ("FORGED", "missing", "pending"))
        run("anchor", "remove", "clock")  # it is long gone
        run("export", trace.id, "--since", V1 / "period.json", "--out", "new.json")
        run("verify", "new.json", *pinned, "--since", V1 / "period.json")


@pytest.mark.parametrize("journal", ["kept", "lost"])
def test_a_home_with_store_2_state_2_and_inbox_3_opens_whole(home, journal):
    """Of ann's refunds, 300 is in the state's database and 20 in its journal. A span waits in the inbox."""
    unpack(V1.with_name("v2"), home)
    if journal == "lost":
        (home / "state" / "state.db-counts").unlink()
    guard = Guard(V1 / "shop.yaml", agent="support")
    with guard.trace(user={"id": "ann"}):
        assert bool(attempt(guard, "refund", amount=281)) == (journal == "kept")
    SpanRecorder(guard).catch_up(100)
    guard.flush()
    with open_store(guard.settings) as store:
        assert store.value("SELECT count() FROM events WHERE tool = 'unlock'") == 2
        if journal == "kept":
            assert verify_store(store).traces == 3
        else:
            with pytest.raises(EvidenceError, match="counter refunded"):
                verify_store(store)


def test_a_later_version_is_refused_by_name(old_home):
    shutil.copy(V1 / "trust.json", old_home)
    for path in (old_home / "trust.json", old_home / "keys/writer.key", *old_home.glob("keys/public/log/*")):
        path.write_text(path.read_text().replace("-v1", "-v2").replace('"version": 1', '"version": 2'))
    for read, named in (
        (lambda: Trust.read(old_home / "trust.json"), "execproof-trust-v2"),
        (lambda: Keyring(old_home).writer_key(), "execproof-secret-v2"),
        (lambda: Keyring(old_home).log_keys(), "version 1.* 2"),
        (lambda: verify_bundle('{"format": "execproof-bundle-v2"}', Trust.read(V1 / "trust.json")), "-v2"),
    ):
        with pytest.raises(InputError, match=named):
            read()


def digest(*parts):
    return sha256(b"".join(parts)).digest()


def sized(text, width):
    data = text if isinstance(text, bytes) else text.encode()
    return len(data).to_bytes(width) + data


def micros(text):
    return (datetime.fromisoformat(text) - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)


def tree_root(leaves):
    if len(leaves) == 1:
        return digest(b"\0", leaves[0])
    split = 1 << (len(leaves) - 1).bit_length() - 1
    return digest(b"\1", tree_root(leaves[:split]), tree_root(leaves[split:]))


def follow_the_specification(bundle, trust):
    """The hashes and signatures of docs/evidence.md, for a bundle that holds the whole log."""
    keys = {key["id"]: Ed25519PublicKey.from_public_bytes(b64decode(key["public"])) for key in trust["keys"]}

    def check(signed, message):
        keys[signed["key_id"]].verify(bytes.fromhex(signed["signature"]), message)

    leaves, seals = [], {}
    for entry in bundle["entries"]:
        check(entry, b"execproof/entry/v1\0" + entry["statement"].encode())
        parts = (entry["statement"], entry["key_id"], bytes.fromhex(entry["signature"]))
        inner = digest(*(sized(part, 4) for part in parts))
        leaves.append(b"execproof/leaf/v1\0" + micros(entry["logged"]).to_bytes(8) + inner)
        statement = json.loads(entry["statement"])
        seals[statement.get("trace_id")] = statement
    assert b64decode(bundle["checkpoints"][0]["note"].split("\n")[2]) == tree_root(leaves)

    for trace in bundle["traces"]:
        hashes, findings = [], [b"execproof/findings/v1\0"]
        for event in trace["events"]:
            raw = {name: bytes.fromhex(event[name]) for name in ("salt", "writer", "previous", "commitment")}
            body = (b"execproof/body/v1\0", raw["salt"], sized(event["detail"], 8), event["content"].encode())
            assert event["body"] != "shown" or digest(*body) == raw["commitment"]
            flags = sum(1 << FLAGS.index(name) for name in event["flags"])
            numbers = struct.pack(">QQB", event["position"], micros(event["time"]), flags)
            names = [sized(event[name], 2) for name in ("kind", "agent", "tool", "verdict")]
            place = (b"execproof/event/v1\0", bytes.fromhex(trace["trace_id"]), raw["writer"])
            hashes.append(digest(*place, numbers, raw["previous"], raw["commitment"], *names))
            if run := event["run"]:
                check(
                    run,
                    b"execproof/run/v1\0" + hashes[-1] + struct.pack(">Q?", run["first"], run["recovered"]),
                )
            for found in event["findings"]:
                texts = [
                    found["policy_id"],
                    found["effect"],
                    found["reason"],
                    found["source"],
                    *found["notify"],
                ]
                findings.append(struct.pack(">Q?I", event["seq"], found["blocked"], len(texts)))
                findings += [sized(text, 4) for text in texts]
        seal = seals[trace["trace_id"]]
        assert (seal["root"], seal["findings"]) == (tree_root(hashes).hex(), digest(*findings).hex())

    for name, text in bundle["policies"].items():
        assert digest(b"execproof/policy/v1\0", text.encode()).hex() == name
    rest = {name: value for name, value in bundle.items() if name != "exporter"}
    canonical = json.dumps(rest, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    check(bundle["exporter"], b"execproof/bundle/v1\0" + digest(canonical.encode()))


def test_the_specification_is_enough_for_another_verifier():
    text, trust = (V1 / "period.json").read_text("utf-8"), json.loads((V1 / "trust.json").read_text())
    follow_the_specification(json.loads(text), trust)
    for old, new in ((":900}", ":90}"), ('"DENY"', '"ALLOW"'), ("At most", "About")):
        with pytest.raises((AssertionError, InvalidSignature)):
            follow_the_specification(json.loads(text.replace(old, new)), trust)
