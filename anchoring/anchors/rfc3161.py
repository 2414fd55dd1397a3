"""An RFC 3161 time-stamp authority. The reply kept is its TimeStampResp over the signed checkpoint."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from asn1crypto.x509 import Certificate as LenientCertificate
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from execproof.anchoring.anchors import remote
from execproof.anchoring.anchors.base import Anchor, Attestation, Level, Log, Pin
from execproof.anchoring.anchors.timestamps import Stamp, build_request, read_stamp
from execproof.schemas.errors import EvidenceError, InputError, Unavailable


class TimestampPin(Pin, frozen=True, tag="rfc3161"):
    roots: str  # PEM

    level = Level.TIMESTAMPED
    meaning = (
        "The authority signed that this checkpoint existed at that time; "
        "that does not show that no other history exists, or that later entries were kept."
    )

    def certificates(self) -> list[x509.Certificate]:
        return _load_pem(self.roots.encode(), f"the roots pinned for anchor {self.name}")

    def check(self, reply: bytes, note: str) -> Attestation:
        roots = self.certificates()
        stamp = read_stamp(reply, note.encode(), roots)
        stamp.chain(roots)
        return self.attest(f"serial {stamp.serial:#x}", stamp.time)


class TimestampAnchor(Anchor, frozen=True, tag="rfc3161"):
    pin: TimestampPin
    url: str

    least_pause = 15  # the strictest published limit, Sectigo's

    def place(self) -> str:
        return remote.shown(self.url)

    def submit(self, note: str, log: Log) -> bytes:
        return _request(self.url, note.encode(), self.pin.certificates())[0]


def connect(name: str, url: str, root_file: Path | None = None) -> tuple[TimestampAnchor, str]:
    """Try the authority once. Returns the anchor, and words for its user on what was pinned."""
    url = remote.checked_url(url)
    try:
        roots = _load_pem(root_file.read_bytes(), str(root_file)) if root_file else []
    except OSError as error:
        raise InputError(f"{root_file}: {error.strerror}") from None
    _, stamp = _request(url, secrets.token_bytes(32), roots)
    if roots:
        source = f"from {root_file}"
    elif roots := _public_root(stamp):
        source = "a public root that this machine already trusts"
    else:
        roots = [_highest(stamp)]
        source = "taken on trust from the first reply: compare it with what the authority publishes"
        if roots == [stamp.signer]:
            source += ". It is the signer's own, so use --root to outlast its renewal"
    pem = b"".join(root.public_bytes(Encoding.PEM) for root in roots).decode()
    lines = [
        f"Pinned {root.subject.rfc4514_string()!r}\n  SHA-256 {root.fingerprint(SHA256()).hex(':').upper()}"
        for root in roots
    ]
    return TimestampAnchor(TimestampPin(name, pem), url), "\n".join([*lines, f"  ({source})"])


def _request(url: str, message: bytes, roots: Sequence[x509.Certificate]) -> tuple[bytes, Stamp]:
    """With no roots, the reply need only be sound in itself."""
    nonce = secrets.randbits(63)
    headers = {"Content-Type": "application/timestamp-query"}
    reply = remote.ask(url, content=build_request(message, nonce), headers=headers)
    try:
        stamp = read_stamp(reply, message, roots)
        stamp.chain(roots or [stamp.signer])
        if stamp.nonce != nonce:
            raise EvidenceError("the timestamp answers another request")
    except EvidenceError as error:  # a faulty authority says nothing against the log
        raise Unavailable(f"{remote.shown(url)}: {error}") from None
    return reply, stamp


def _public_root(stamp: Stamp) -> list[x509.Certificate]:
    import httpx

    issuers = {certificate.issuer.public_bytes() for certificate in stamp.certificates}
    for der in httpx.create_ssl_context().get_ca_certs(binary_form=True):
        # Some old roots break rules that `cryptography` enforces, so only likely ones reach it.
        if LenientCertificate.load(der).subject.dump() in issuers:
            try:
                return stamp.chain([x509.load_der_x509_certificate(der)])[-1:]
            except (EvidenceError, ValueError):
                continue
    return []


def _highest(stamp: Stamp) -> x509.Certificate:
    """The certificate in the reply that is furthest up the signer's chain."""
    longest = [stamp.signer]
    for certificate in stamp.certificates:
        try:
            longest = max(longest, stamp.chain([certificate]), key=len)
        except EvidenceError:
            continue
    return longest[-1]


def _load_pem(pem: bytes, place: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(pem)
    except (ValueError, x509.InvalidVersion):
        raise InputError(f"{place}: expected certificates in PEM form") from None
