"""RFC 3161 requests and replies, as bytes. Certificates are judged at the reply's own time."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

from asn1crypto import cms, core, tsp
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509 import verification
from cryptography.x509.oid import ExtendedKeyUsageOID

from execproof.schemas.errors import EvidenceError

MAX_CERTIFICATES = 16

_HASHES = {"sha256": hashes.SHA256(), "sha384": hashes.SHA384(), "sha512": hashes.SHA512()}
_TIME_STAMPING = ExtendedKeyUsageOID.TIME_STAMPING


class _Response(core.Sequence):  # type: ignore[misc]
    """Section 2.4.2. The library's own class insists on a token, which a refusal lacks."""

    _fields = [("status", tsp.PKIStatusInfo), ("token", cms.ContentInfo, {"optional": True})]  # noqa: RUF012


class Stamp(NamedTuple):
    """A reply whose signature holds. Whether its signer is to be trusted is for `chain` to say."""

    time: datetime
    serial: int
    nonce: int | None
    signer: x509.Certificate
    certificates: list[x509.Certificate]

    def chain(self, roots: Sequence[x509.Certificate]) -> list[x509.Certificate]:
        """The path from the signer to one of `roots`, which may be the signer's own certificate."""
        anything, agnostic = verification.ExtensionPolicy.permit_all(), verification.Criticality.AGNOSTIC
        issuers = (
            anything.require_present(x509.BasicConstraints, agnostic, None)
            .may_be_present(x509.KeyUsage, agnostic, _may_issue)
            .may_be_present(x509.ExtendedKeyUsage, agnostic, _may_delegate_stamping)
        )
        signers = anything.require_present(x509.ExtendedKeyUsage, verification.Criticality.CRITICAL, _stamps)
        policy = verification.PolicyBuilder().store(verification.Store(list(roots))).time(self.time)
        verifier = policy.extension_policies(ca_policy=issuers, ee_policy=signers).build_client_verifier()
        with _parsing():
            try:
                return verifier.verify(self.signer, self.certificates).chain
            except verification.VerificationError as error:
                raise EvidenceError(
                    f"the timestamp's signer {self.signer.subject.rfc4514_string()[:200]!r} is not a "
                    f"time-stamping authority under the pinned root: {str(error)[:300]!r}"
                ) from None


def build_request(message: bytes, nonce: int) -> bytes:
    imprint = {"hash_algorithm": {"algorithm": "sha256"}, "hashed_message": hashlib.sha256(message).digest()}
    fields = {"version": "v1", "message_imprint": imprint, "nonce": nonce, "cert_req": True}
    return bytes(tsp.TimeStampReq(fields).dump())


def read_stamp(reply: bytes, message: bytes, known: Sequence[x509.Certificate] = ()) -> Stamp:
    """Check that a reply is granted, about `message`, and signed by the certificate that it names.

    `known` supplies that certificate where the reply leaves it out.
    """
    with _parsing():
        response = _Response.load(reply, strict=True)
        status = response["status"].native
        if status["status"] not in ("granted", "granted_with_mods"):
            reason = " ".join([*(status["status_string"] or ()), *sorted(status["fail_info"] or ())])
            raise EvidenceError(f"the authority gave no timestamp: {status['status']} {reason[:200]!r}")
        signed = response["token"]["content"]
        content = signed["encap_content_info"]
        [signer_info] = signed["signer_infos"]
        attributes = {item["type"].native: item["values"][0] for item in signer_info["signed_attrs"]}
        if not content["content_type"].native == attributes["content_type"].native == "tst_info":
            raise EvidenceError("what the authority signed is not a timestamp")
        statement = bytes(content["content"])
        if _digest(signer_info["digest_algorithm"], statement) != attributes["message_digest"].native:
            raise EvidenceError("the timestamp differs from what its authority signed")

        if len(signed["certificates"]) > MAX_CERTIFICATES:
            raise EvidenceError(f"the timestamp carries more than {MAX_CERTIFICATES} certificates")
        carried = [item.chosen.dump() for item in signed["certificates"] if item.name == "certificate"]
        certificates = [*map(x509.load_der_x509_certificate, carried), *known]
        signer = _named_signer(attributes, certificates)
        _check_signature(signer_info, signer)

        info = tsp.TSTInfo.load(statement, strict=True)
        imprint = info["message_imprint"]
        if _digest(imprint["hash_algorithm"], message) != imprint["hashed_message"].native:
            raise EvidenceError("the timestamp is about other data")
        time = info["gen_time"].native
        if info["version"].native != "v1" or not isinstance(time, datetime) or time.tzinfo is None:
            raise EvidenceError("the timestamp is not of version 1 with a time in UTC")
        return Stamp(time, info["serial_number"].native, info["nonce"].native, signer, certificates)


@contextmanager
def _parsing() -> Iterator[None]:
    """Both libraries parse lazily, and report bad bytes with many kinds of exception."""
    try:
        yield
    except EvidenceError:
        raise
    except Exception as error:
        raise EvidenceError(f"the timestamp is malformed: {str(error)[:120]!r}") from None


def _hash(algorithm: Any) -> hashes.HashAlgorithm:
    name = algorithm["algorithm"].native
    if name not in _HASHES:
        raise EvidenceError(f"the timestamp uses the hash {name[:50]}; accepted: {', '.join(_HASHES)}")
    return _HASHES[name]


def _digest(algorithm: Any, data: bytes) -> bytes:
    return hashlib.new(_hash(algorithm).name, data).digest()


def _named_signer(attributes: dict[str, Any], certificates: Sequence[x509.Certificate]) -> x509.Certificate:
    """The certificate whose hash is among the signed attributes (RFC 5816, section 2.2.1)."""
    if "signing_certificate_v2" in attributes:
        named = attributes["signing_certificate_v2"]["certs"][0]
        algorithm = named["hash_algorithm"]["algorithm"].native
    else:
        named, algorithm = attributes["signing_certificate"]["certs"][0], "sha1"
    for certificate in certificates:
        if (
            hashlib.new(algorithm, certificate.public_bytes(Encoding.DER)).digest()
            == named["cert_hash"].native
        ):
            return certificate
    raise EvidenceError("the certificate of the timestamp's signer is neither in it nor pinned")


def _check_signature(signer_info: Any, signer: x509.Certificate) -> None:
    signed = signer_info["signed_attrs"].untag().dump()  # as a SET OF: RFC 5652, section 5.4
    signature, scheme = signer_info["signature"].native, signer_info["signature_algorithm"]
    key, digest = signer.public_key(), _hash(signer_info["digest_algorithm"])
    try:
        if isinstance(key, ec.EllipticCurvePublicKey) and key.key_size >= 256:
            key.verify(signature, signed, ec.ECDSA(digest))
        elif isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048:
            pss = padding.PSS(padding.MGF1(digest), padding.PSS.AUTO)
            key.verify(
                signature,
                signed,
                pss if scheme.signature_algo == "rsassa_pss" else padding.PKCS1v15(),
                digest,
            )
        else:
            raise EvidenceError(
                "the timestamp's key is neither RSA of 2048 bits or more nor ECDSA of 256 or more"
            )
    except InvalidSignature:
        raise EvidenceError("the timestamp's signature is wrong") from None


def _stamps(_policy: object, _certificate: object, usages: x509.ExtendedKeyUsage) -> None:
    if list(usages) != [_TIME_STAMPING]:  # section 2.3
        raise ValueError("its key is not reserved for time-stamping")


def _may_issue(_policy: object, _certificate: object, usage: x509.KeyUsage | None) -> None:
    if usage is not None and not usage.key_cert_sign:
        raise ValueError("an issuer's key may not sign certificates")


def _may_delegate_stamping(
    _policy: object, _certificate: object, usages: x509.ExtendedKeyUsage | None
) -> None:
    if usages is not None and not {_TIME_STAMPING, ExtendedKeyUsageOID.ANY_EXTENDED_KEY_USAGE} & {*usages}:
        raise ValueError("an issuer is limited to other purposes")
