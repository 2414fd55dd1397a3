import random
import shlex
import subprocess
from datetime import UTC, datetime

import pytest
from cryptography import x509
from services.authority import TimeStampAuthority
from services.certificates import CertificateAuthority, openssl
from services.loopback import answering

from execproof.anchoring.anchors import rfc3161
from execproof.anchoring.anchors.base import Level
from execproof.anchoring.anchors.files import write_files
from execproof.anchoring.anchors.receipts import check_receipt, write_receipt
from execproof.anchoring.anchors.timestamps import Stamp, build_request
from execproof.anchoring.checkpoint import verify_checkpoint
from execproof.schemas.errors import EvidenceError, InputError, Unavailable
from execproof.schemas.keys import SigningKey


@pytest.fixture
def tsa(authority):
    return authority


def load(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


@pytest.mark.parametrize("source", ["--root", "public root", "root in the reply", "signer alone"])
def test_what_is_pinned_verifies_here_and_in_openssl(tsa, log, tmp_path, monkeypatch, source):
    if source == "public root":
        monkeypatch.setenv("SSL_CERT_FILE", str(tsa.ca))
    if source == "root in the reply":
        tsa.config.write_text(tsa.config.read_text() + f"certs = {tsa.ca}\n")
    anchor, words = rfc3161.connect("tsa", tsa.url, tsa.ca if source == "--root" else None)
    pinned = tsa.certificate if source == "signer alone" else tsa.ca
    assert anchor.pin.certificates() == [load(pinned)]
    assert (
        openssl("x509", "-in", pinned, "-noout", "-fingerprint", "-sha256").split(b"=")[1].decode() in words
    )
    assert ("taken on trust" in words) == (source in ("root in the reply", "signer alone"))

    attestation = log.anchor(anchor, 3)
    assert attestation.level is Level.TIMESTAMPED
    assert abs(datetime.now(UTC) - attestation.time).total_seconds() < 300
    assert log.read_back(anchor) is None

    note, folder = log.note(), tmp_path / "two words"
    receipt = write_receipt(anchor.pin, anchor.submit(note, log.view), note, log.key)
    [line] = write_files(folder, note, [receipt], [anchor.pin], [log.key.public])
    command = shlex.split(line.removeprefix("tsa: "))
    assert subprocess.run(command, capture_output=True).stdout == b"Verification: OK\n"
    (folder / "checkpoint.txt").write_text(log.resize(4))
    assert subprocess.run(command, capture_output=True).returncode == 1


def test_an_authority_under_another_root_is_refused(tsa, log, tmp_path):
    with TimeStampAuthority(tmp_path / "namesake") as namesake:
        with pytest.raises(Unavailable, match="under the pinned root"):
            rfc3161.connect("tsa", namesake.url, tsa.ca)
        note = log.resize(1)
        reply = rfc3161.connect("tsa", namesake.url)[0].submit(note, log.view)
    for root in (tsa.ca, None):
        pin = rfc3161.connect("tsa", tsa.url, root)[0].pin
        with pytest.raises(EvidenceError, match="under the pinned root"):
            check_receipt(write_receipt(pin, reply, note, log.key), note, [pin], [log.key.public])


@pytest.mark.parametrize(
    "usage",
    [[], ["extendedKeyUsage=timeStamping"], ["extendedKeyUsage=critical,serverAuth,timeStamping"]],
)
def test_only_a_key_reserved_for_time_stamping_counts(tmp_path, usage):
    root = CertificateAuthority(tmp_path)
    good, bad = (
        load(root.issue("signer", one)[0]) for one in (["extendedKeyUsage=critical,timeStamping"], usage)
    )
    stamp = Stamp(datetime.now(UTC), 1, None, good, [])
    assert stamp.chain([load(root.certificate)]) == [good, load(root.certificate)]
    for pinned in (load(root.certificate), bad):
        with pytest.raises(EvidenceError):
            stamp._replace(signer=bad).chain([pinned])


def test_a_certificate_that_is_no_issuer_cannot_make_an_authority(tmp_path):
    root = CertificateAuthority(tmp_path)
    pinned = load(root.certificate)
    root.certificate, root.key = root.issue("customer", [])
    signer = load(root.issue("signer", ["extendedKeyUsage=critical,timeStamping"])[0])
    with pytest.raises(EvidenceError):
        Stamp(datetime.now(UTC), 1, None, signer, [load(root.certificate)]).chain([pinned])


def test_a_replayed_or_faulty_answer_is_the_authoritys_failure(tsa, log):
    anchor, note = rfc3161.connect("tsa", tsa.url)[0], log.resize(1)
    replayed, refusal = tsa.reply(build_request(note.encode(), 7)), tsa.reply(b"not a request")
    for reply, words in [
        (replayed, "another request"),
        (refusal, "gave no timestamp"),
        (b"<html>", "malformed"),
    ]:
        tsa.reply = lambda query, reply=reply: reply
        with pytest.raises(Unavailable, match=words):
            anchor.submit(note, log.view)
    with answering(lambda body: (429, b"slow down")) as url, pytest.raises(Unavailable, match=r"429.*slow"):
        rfc3161.connect("tsa", url)


def test_a_root_file_is_read_as_people_save_it_or_named(tsa, tmp_path):
    saved = tmp_path / "root.pem"
    saved.write_bytes(b"\xef\xbb\xbf" + tsa.ca.read_bytes().replace(b"\n", b"\r\n"))
    assert rfc3161.connect("tsa", tsa.url, saved)[0].pin.certificates() == [load(tsa.ca)]
    for path in (tsa.config, tmp_path / "absent.pem"):
        with pytest.raises(InputError, match=path.name):
            rfc3161.connect("tsa", tsa.url, path)


@pytest.fixture
def receipted(tsa, log):
    anchor, note = rfc3161.connect("tsa", tsa.url, tsa.ca)[0], log.resize(5)
    return write_receipt(anchor.pin, anchor.submit(note, log.view), note, log.key), note, anchor.pin


def test_no_byte_of_a_receipt_goes_unchecked(receipted, log):
    receipt, note, pin = receipted
    check_receipt(receipt, note, [pin], [log.key.public])
    for at, byte in enumerate(receipt):
        for replacement in (b"", bytes([byte ^ 1])):
            with pytest.raises(EvidenceError):
                check_receipt(receipt[:at] + replacement + receipt[at + 1 :], note, [pin], [log.key.public])
    with pytest.raises(EvidenceError, match="anchor tsa for size 6"):
        check_receipt(receipt, log.resize(6), [pin], [log.key.public])
    with pytest.raises(EvidenceError, match="trusted log key"):
        check_receipt(receipt, note, [pin], [SigningKey(bytes(32)).public])
    with pytest.raises(EvidenceError, match="format version 2"):
        check_receipt(receipt.replace(b'"version":1', b'"version":2'), note, [pin], [log.key.public])


def test_the_operators_signature_earns_no_level(receipted, log):
    receipt, note, pin = receipted
    assert check_receipt(receipt, note, [], [log.key.public]).level is Level.SIGNED
    with pytest.raises(EvidenceError, match="malformed"):
        check_receipt(write_receipt(pin, b"trust me", note, log.key), note, [pin], [log.key.public])


def test_fuzzed_receipts_and_checkpoints_get_a_clear_refusal(receipted, log):
    receipt, note, pin = receipted
    chance = random.Random(6962)
    pieces = ["\n", "\n\n", "\0", "\x1b", '"', "\\", "+", "=", "\u2014 ", "\udc80", "9" * 5000, "[" * 50_000]

    def mangle(text):
        start, piece = chance.randrange(len(text)), chance.choice([*pieces, text[: chance.randrange(99)]])
        return text[:start] + piece + text[start + chance.choice([0, 1, 9, 9999]) :]

    for _ in range(1500):
        broken_note, broken = mangle(note), mangle(receipt.decode()).encode(errors="surrogateescape")
        for check, arguments in [
            (verify_checkpoint, (broken_note, log.view.origin)),
            (check_receipt, (receipt, broken_note, [pin])),
            (check_receipt, (broken, note, [pin])),
        ]:
            if broken_note != note and broken != receipt:
                with pytest.raises(EvidenceError) as refusal:
                    check(*arguments, [log.key.public])
                assert str(refusal.value).isprintable()
                assert len(str(refusal.value)) < 600
