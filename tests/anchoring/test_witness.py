from dataclasses import replace
from datetime import UTC, datetime

import pytest
from services.anchor_peers import litewitness
from services.loopback import answering

from execproof.anchoring.anchors import witness
from execproof.anchoring.anchors.base import Level
from execproof.anchoring.notes import Verifier
from execproof.schemas.errors import EvidenceError, InputError, Unavailable
from execproof.schemas.keys import SigningKey

STRANGER = str(Verifier("witness.test", b"\4", SigningKey(b"s" * 32).public))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with litewitness(tmp_path_factory.mktemp("witness")) as started:
        yield started


@pytest.fixture
def anchor(server, log):
    server.enroll(log.verifier_key)
    return witness.connect("witness", server.url + "/", server.key)


@pytest.mark.peers
def test_litewitness_cosigns_a_growing_log(anchor, log):
    assert log.read_back(anchor).level is Level.SIGNED
    for size in (1, 2, 7, 7, 64, 300):
        attestation = log.anchor(anchor, size)
        assert (attestation.level, attestation.reference) == (Level.WITNESSED, "witness.test")
        assert abs(datetime.now(UTC) - attestation.time).total_seconds() < 300
    log.resize(301)
    assert log.read_back(anchor, 300)[2:] == (Level.WITNESSED, 301, 1, None)


@pytest.mark.peers
def test_litewitness_refuses_a_rollback_and_a_fork(anchor, log):
    log.anchor(anchor, 9)
    log.assert_rewrites_are_caught(anchor)
    with pytest.raises(EvidenceError, match="forked"):
        log.anchor(anchor, 20)


@pytest.mark.peers
def test_a_checkpoint_that_was_overtaken_is_no_rollback(anchor, log):
    stale = log.resize(3)
    log.anchor(anchor, 5)
    with pytest.raises(Unavailable, match="newer checkpoints"):
        anchor.submit(stale, log.view)
    notes = iter([stale])
    [held] = anchor.held(replace(log.view, latest=lambda: next(notes, None) or log.note()))
    assert held.size == 5


@pytest.mark.peers
def test_a_cosignature_holds_for_its_checkpoint_and_witness_only(anchor, log):
    note = log.resize(4)
    reply = anchor.submit(note, log.view)
    for pin, cosignature, checkpoint in [
        (anchor.pin, reply, log.resize(5)),
        (anchor.pin, reply * 2, note),
        (witness.WitnessPin("witness", STRANGER), reply, note),
        *(
            (anchor.pin, reply[:at] + bytes([reply[at] ^ 1]) + reply[at + 1 :], note)
            for at in range(len(reply))
        ),
    ]:
        with pytest.raises(EvidenceError):
            pin.check(cosignature, checkpoint)
    as_log_key = str(Verifier.parse(anchor.pin.key)._replace(type=b"\1"))
    assert witness.connect("witness", anchor.url, as_log_key) == anchor


@pytest.mark.peers
def test_a_witness_that_is_not_set_up_is_no_evidence_against_the_log(server, log):
    anchor = witness.connect("witness", server.url, STRANGER)
    with pytest.raises(Unavailable, match="does not know this log") as refused:
        log.anchor(anchor, 1)
    assert log.verifier_key in str(refused.value)
    server.enroll(log.verifier_key)
    with pytest.raises(Unavailable, match="did not sign with the key"):
        log.anchor(anchor, 1)


@pytest.mark.parametrize(
    "answer",
    [(500, b"\x1b[2J"), (409, b"soon"), (409, b"2\n"), (200, b""), (200, b"x" * 100_000), (302, b"")],
    ids=range(6),
)
def test_a_faulty_witness_could_not_be_checked(log, answer):
    log.resize(3)
    with answering(lambda body: answer) as url:
        reading = log.read_back(witness.connect("witness", url, STRANGER))
    assert isinstance(reading.error, Unavailable)
    assert reading.meaning.isprintable()


def test_the_first_protocol_versions_answer_to_a_fork_is_understood(log):
    with answering(lambda body: (409, b"3\n")) as url, pytest.raises(EvidenceError, match="forked"):
        log.anchor(witness.connect("witness", url, STRANGER), 3)


@pytest.mark.parametrize("key", ["", "witness.test", STRANGER.replace("test", "tent"), STRANGER[:-4]])
def test_a_mistyped_key_is_refused(key):
    with pytest.raises(InputError, match="verifier key"):
        witness.connect("witness", "http://127.0.0.1:1", key)
