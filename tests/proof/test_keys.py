import json
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from shop_site import new_chain, run

from execproof.schemas.entries import Entry, Erasure, Notice
from execproof.schemas.errors import EvidenceError, InputError, Unavailable
from execproof.schemas.keys import Keyring, PublicKey, SigningKey
from execproof.streams.log import Sequencer, read_erasures

STEPS = (("start", {}), ("end", ""))


def acts(site):
    statements = [row.entry.read() for row in site.store.log_rows("1")]
    return [statement.act for statement in statements if isinstance(statement, Notice)]


def test_signatures_are_openssls_and_no_byte_moves_between_one_and_its_message():
    seed, message = bytes(range(32)), b"run"
    key = SigningKey(seed)
    signature = key.sign(message)
    assert signature == Ed25519PrivateKey.from_private_bytes(seed).sign(message)
    key.public.verify(signature, message)
    for moved in ((signature + b"r", b"un"), (signature[:-1], signature[-1:] + message), (b"", b"")):
        with pytest.raises(EvidenceError):
            key.public.verify(*moved)


def test_a_key_of_small_order_vouches_for_nothing():
    identity = b"\1" + bytes(31)
    with pytest.raises(EvidenceError):
        PublicKey(identity).verify(identity + bytes(32), b"anything")


def test_rotation_keeps_old_evidence_and_runs_on_their_way(site, home):
    first = site.converse()
    old_bundle, old_trust, secret = site.export(first), site.trust(), (home / "keys/log.key").read_bytes()
    on_its_way = site.write(new_chain(), *STEPS)
    run("keys", "rotate")
    run("keys", "rotate", "log")
    site.ingest(on_its_way + site.write(chain := new_chain(), *STEPS))

    assert (site.verify().traces, site.verify().strays, acts(site)) == (3, 0, ["key_rotated"] * 2)
    for bundle in (old_bundle, site.export(first), site.export(chain.trace_id.hex())):
        site.check(bundle)
    site.check(old_bundle, old_trust)
    with pytest.raises(EvidenceError, match="trusted log key"):
        site.check(site.export(first), old_trust)
    assert run("keys", "list").count("retired") == 2
    assert all(path.read_bytes() != secret for path in (home / "keys").glob("*.key"))
    assert secret.split()[1].decode() not in run("trust")


def test_a_revoked_writer_is_refused_and_its_past_stays_valid(site, tmp_path, monkeypatch):
    agent = Keyring(tmp_path / "agent").writer_key()
    Path("agent.pub").write_bytes(f"\ufeff{agent.public}\r\n\r\n".encode())
    run("keys", "enroll", "agent.pub", "--name", "till 3")
    run("keys", "enroll", "-", input=str(agent.public))
    site.ingest(site.write(past := new_chain(), ("start", {}), key=agent), seal=False)
    assert "counts only" in run("keys", "revoke", agent.id, "--reason", "lost")
    run("keys", "revoke", agent.id)
    assert acts(site) == ["key_enrolled", "key_revoked"]
    assert "till 3" in run("keys", "list")

    later = site.write(new_chain(), *STEPS, key=agent)
    site.ingest(later)
    assert (site.verify().traces, site.store.value("SELECT count() FROM rejected")) == (1, 1)
    site.check(site.export(past.trace_id.hex()))
    with pytest.raises(InputError, match="was revoked"):
        run("keys", "enroll", str(agent.public))

    monkeypatch.setattr(Keyring, "accepted_writers", lambda _: {agent.id: agent.public})
    site.ingest(later)
    with pytest.raises(EvidenceError, match="not sealed before its revocation"):
        site.verify()


def test_a_revoked_log_key_counts_only_for_the_past(site):
    first = site.converse()
    undated = site.export(first)
    site.add_authority()
    dated, stolen = site.export(first), site.keyring.log_key()
    with pytest.raises(InputError, match="keys rotate log"):
        run("keys", "revoke", stolen.id)
    run("keys", "rotate", "log")
    run("keys", "revoke", stolen.id)
    sequencer = Sequencer(site.settings, site.store)
    sequencer.append([(sequencer.next_offset, 0, Entry.sign(Erasure((first,), "", 0, 0), stolen))])

    assert (site.verify().strays, site.verify().erasures) == (1, 0)
    assert list(read_erasures(site.store, site.keyring)) == []
    site.check(dated)
    document = json.loads(site.export(first))
    site.check(document)
    with pytest.raises(Unavailable, match="revoked"):
        site.check(undated)
    site.roll_back(1)
    with pytest.raises(EvidenceError, match="trusted log key"):
        site.verify()


def test_an_agents_home_prepares_its_next_key_without_a_store(home, monkeypatch):
    monkeypatch.setenv("EXECPROOF_KAFKA", "127.0.0.1:1")
    current, coming = run("keys", "show"), run("keys", "show", "--next")
    assert coming.strip() in run("keys", "rotate")
    assert run("keys", "show") == coming != current
    assert " log " not in run("keys", "list")
    with pytest.raises(InputError, match="signs no log"):
        run("keys", "rotate", "log")
    with pytest.raises(InputError, match="execproof-secret-v1, where execproof-public-v1 is needed"):
        run("keys", "enroll", home / "keys" / "writer.key")
