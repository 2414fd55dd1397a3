"""Bundles: evidence as one file, and the offline verifier. It needs only the base install.

The exporter signs the whole document with the log's key. That adds no trust to the evidence inside. It
shows who chose to withhold a body, and makes the removal of a receipt visible.
"""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any, Final

from execproof.anchoring.bundle_format import FORMAT, from_document, to_document
from execproof.anchoring.checkpoint import Checkpoint, verify_checkpoint
from execproof.anchoring.evidence import Evidence, Verified, check_evidence
from execproof.anchoring.trust import Trust, read_document
from execproof.schemas.errors import EvidenceError, InputError, Unavailable
from execproof.schemas.keys import LOG, SigningKey

MAX_BUNDLE_BYTES: Final = 512 << 20


def write_bundle(evidence: Evidence, key: SigningKey) -> bytes:
    return sign_document(to_document(evidence), key)


def sign_document(document: dict[str, Any], key: SigningKey) -> bytes:
    exporter = {"key_id": key.id, "signature": key.sign(_message(document)).hex()}
    text = _encode(json.dumps(document | {"exporter": exporter}, ensure_ascii=False, indent=1) + "\n")
    if len(text) > MAX_BUNDLE_BYTES:
        raise InputError(f"a bundle is limited to {MAX_BUNDLE_BYTES >> 20} MiB; export less at a time")
    return text


def verify_file(path: Path, trust: Trust, since: Checkpoint | None = None) -> Verified:
    try:
        return verify_bundle(read_document(path, MAX_BUNDLE_BYTES), trust, since)
    except _NoBundle as error:
        raise InputError(f"{path}: {error}") from None


def verify_bundle(text: str, trust: Trust, since: Checkpoint | None = None) -> Verified:
    """Raises EvidenceError if it does not hold, Unavailable if we cannot tell, InputError for no bundle."""
    document = _parse(text)
    exporter = document.pop("exporter", None)
    if (found := document.get("format")) != FORMAT:
        problem = f"its format is {str(found)[:40]!r}, and this release reads {FORMAT}"
        if _signer(document | {"format": FORMAT}, exporter, trust):
            raise EvidenceError(f"the bundle was changed after its export: {problem}")
        raise _NoBundle(f"not a bundle: {problem}")
    verified = check_evidence(from_document(document), trust)
    signer = _signer(document, exporter, trust)  # last, so that a changed event is named first
    if signer is None:
        raise EvidenceError(
            "the bundle is not as a trusted log key exported it: a part was removed or changed"
        )
    if since:
        _check_since(verified, since)
    verified.check_verdicts()
    _check_revocations(verified, signer, trust)
    return verified


def read_since(path: Path, trust: Trust) -> Checkpoint:
    """The checkpoint in a file that holds a signed note or an earlier bundle."""
    text = read_document(path, MAX_BUNDLE_BYTES).strip() + "\n"
    try:
        if text.startswith("{"):
            text = (
                from_document({k: v for k, v in _parse(text).items() if k != "exporter"}).checkpoints[0].note
            )
        return verify_checkpoint(text, trust.origin, trust.keys_of(LOG).values())
    except (InputError, IndexError):
        raise InputError(f"{path}: neither a checkpoint nor a bundle") from None
    except EvidenceError as error:
        # A well-formed checkpoint of another log or key is what a replaced log looks like.
        family = EvidenceError if "\n\n\u2014 " in text else InputError
        raise family(f"{path}: {error}") from None


class _NoBundle(InputError):
    pass


def _parse(text: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            raise EvidenceError("the bundle gives a field twice, so readers would see different values")
        return members

    try:
        document = json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise _NoBundle(f"not JSON: {str(error)[:200]}") from None
    if not isinstance(document, dict):
        raise _NoBundle("not a bundle: it is not a JSON object")
    return document


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # which writes a lone surrogate as its JSON escape


def _message(document: dict[str, Any]) -> bytes:
    canonical = json.dumps(document, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    return b"execproof/bundle/v1\0" + sha256(_encode(canonical)).digest()


def _signer(document: dict[str, Any], exporter: Any, trust: Trust) -> str | None:
    """The id of the trusted log key that exported exactly this document."""
    try:
        key, signature = trust.keys_of(LOG)[exporter["key_id"]], bytes.fromhex(exporter["signature"])
        key.verify(signature, _message(document))
    except (EvidenceError, LookupError, TypeError, ValueError, RecursionError):
        return None
    return key.id if exporter == {"key_id": key.id, "signature": signature.hex()} else None


def _check_since(verified: Verified, since: Checkpoint) -> None:
    same_size = [checkpoint for checkpoint in verified.checkpoints if checkpoint.size == since.size]
    if any(checkpoint.root != since.root for checkpoint in same_size):
        raise EvidenceError(f"the log was forked: it had another root at size {since.size}")
    if since.size > verified.checkpoint.size:
        raise Unavailable(
            f"the bundle's log has size {verified.checkpoint.size}, and yours had {since.size}: the bundle"
            " is older, or the log was rolled back. Ask for a new export, made with --since"
        )
    if since.size and not same_size:
        raise Unavailable(
            f"the bundle has no proof from size {since.size}; ask for an export made with --since"
        )


def _check_revocations(verified: Verified, signer: str, trust: Trust) -> None:
    """Whoever stole a log key can sign a whole other log, so something else must vouch for this one."""
    revoked = {key.id: key.revoked for key in trust.keys if key.role == LOG and key.revoked}
    if signer in revoked and not any(
        one.time and one.time < revoked[signer] for one in verified.attestations
    ):
        raise Unavailable(
            f"the bundle was exported with log key {signer}, which is revoked, and no anchor dates it"
            " before that. Ask for a new export"
        )
