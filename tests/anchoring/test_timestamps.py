import random
from datetime import UTC, datetime

import pytest
from cryptography import x509

from execproof.anchoring.anchors.timestamps import read_stamp
from execproof.schemas.errors import EvidenceError

GOOD = {
    "freetsa/response.tsr": (2024, 4, 9),
    "globalsign/response.tsr": (2021, 9, 18),
    "identrust/response.tsr": (2025, 3, 11),
    "sigstore-staging/response-no-embedded-cert.tsr": (2025,),
    "sigstore-staging/response-sha256.tsr": (2025,),
    "sigstore-staging/response-sha384.tsr": (2025,),
    "sigstore-staging/response-sha512.tsr": (2025,),
}


def recorded(shared, name):
    path = shared / "data/rfc3161" / name
    roots = x509.load_pem_x509_certificates(path.with_name("chain.pem").read_bytes())
    return path.read_bytes(), path.with_name("message.bin").read_bytes(), roots


def verify(reply, message, roots):
    stamp = read_stamp(reply, message, roots)
    stamp.chain(roots)
    return stamp


@pytest.mark.parametrize("name", GOOD)
def test_replies_of_public_authorities_verify_for_their_message_and_root_only(shared, name):
    reply, message, roots = recorded(shared, name)
    stamp = verify(reply, message, roots)
    assert stamp.time.timetuple()[: len(GOOD[name])] == GOOD[name]
    assert stamp.chain(roots[-1:])[-1] == roots[-1]
    with pytest.raises(EvidenceError, match="about other data"):
        verify(reply, message + b"!", roots)
    other = "identrust/response.tsr" if "freetsa" in name else "freetsa/response.tsr"
    with pytest.raises(EvidenceError, match="under the pinned root"):
        stamp.chain(recorded(shared, other)[2])


def test_a_wrong_signature_fails(shared):
    with pytest.raises(EvidenceError, match="signature is wrong"):
        verify(*recorded(shared, "sigstore-staging/response-invalid-signature.tsr"))


def test_a_refusal_is_named(shared):
    with pytest.raises(EvidenceError, match="gave no timestamp: rejection"):
        read_stamp((shared / "data/rfc3161/rejected/response.tsr").read_bytes(), b"anything")


@pytest.mark.parametrize("year", [2001, 2060])
def test_a_certificate_must_be_valid_at_the_stamped_time(shared, year):
    reply, message, roots = recorded(shared, "identrust/response.tsr")
    stamp = read_stamp(reply, message)._replace(time=datetime(year, 1, 1, tzinfo=UTC))
    for pinned in (roots, [stamp.signer]):
        with pytest.raises(EvidenceError, match="not valid at"):
            stamp.chain(pinned)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["sigstore-staging/response-sha256.tsr", "globalsign/response.tsr"])
def test_a_damaged_reply_is_refused_or_says_what_it_said(shared, name):
    reply, message, roots = recorded(shared, name)
    original, chance, refused = verify(reply, message, roots), random.Random(3161), 0
    for _ in range(600):
        at = chance.randrange(len(reply))
        damaged = reply[:at] + chance.randbytes(chance.choice([0, 1, 1, 1, 4])) + reply[at + 1 :]
        try:
            assert verify(damaged, message, roots)[:4] == original[:4]
        except EvidenceError:
            refused += 1
    assert refused > 400
