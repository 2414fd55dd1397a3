"""A C2SP witness (c2sp.org/tlog-witness). The reply kept is its cosignature line."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from execproof.anchoring.anchors import remote
from execproof.anchoring.anchors.base import Anchor, Attestation, Level, Log, Pin
from execproof.anchoring.checkpoint import Checkpoint, parse_checkpoint, verifier_key
from execproof.anchoring.merkle import prove_consistency
from execproof.anchoring.notes import (
    COSIGNER_KEY_TYPE,
    LOG_KEY_TYPE,
    Verifier,
    encode_base64,
    parse_signatures,
)
from execproof.schemas.errors import EvidenceError, InputError, Unavailable

FRESH = timedelta(minutes=5)

_ROUNDS = 5
_YEAR_10000 = 253_402_300_800


class WitnessPin(Pin, frozen=True, tag="witness"):
    key: str  # a verifier key

    level = Level.WITNESSED
    meaning = (
        "The witness signed that at that time this checkpoint extended every earlier one it had seen; "
        "only asking the witness shows whether later entries were dropped."
    )

    def verifier(self) -> Verifier:
        """Witnesses publish their key under either type, and cosign under one."""
        verifier = Verifier.parse(self.key)
        if verifier.type not in (LOG_KEY_TYPE, COSIGNER_KEY_TYPE):
            raise InputError(f"the key of witness {self.name} is not an Ed25519 key")
        return verifier._replace(type=COSIGNER_KEY_TYPE)

    def check(self, reply: bytes, note: str) -> Attestation:
        verifier = self.verifier()
        signature, *others = parse_signatures(reply.decode(errors="replace"))
        seconds = int.from_bytes(signature.value[:8])
        if others or not verifier.is_named_in(signature) or not 0 < seconds < _YEAR_10000:
            raise EvidenceError(f"the cosignature is not one of witness {verifier.name}")
        message = f"cosignature/v1\ntime {seconds}\n{parse_checkpoint(note).text()}"
        verifier.key.verify(signature.value[8:], message.encode())
        return self.attest(verifier.name, datetime.fromtimestamp(seconds, UTC))


class WitnessAnchor(Anchor, frozen=True, tag="witness"):
    pin: WitnessPin
    url: str

    level_read_back = Level.WITNESSED

    def place(self) -> str:
        return remote.shown(self.url)

    def submit(self, note: str, log: Log) -> bytes:
        size, old = parse_checkpoint(note).size, 0
        for _ in range(_ROUNDS):
            proof = "".join(
                encode_base64(node) + "\n" for node in prove_consistency(old, size, log.read_nodes)
            )
            status, body = remote.post(self.url, "/add-checkpoint", content=f"old {old}\n{proof}\n{note}")
            if status == 200:
                return self._cosignature(body, note)
            if status in (403, 404):
                raise Unavailable(
                    f"{self.place()} does not know this log (HTTP {status}). Give its operator the origin "
                    f"{log.origin} and the key {verifier_key(log.origin, log.key)}"
                )
            seen = int(body) if status == 409 and re.fullmatch(rb"[0-9]{1,19}\n", body) else None
            # Version 1.0.0 of the protocol answers 409, not 422, to another root of the same size.
            if status == 422 or seen == old == size:
                raise EvidenceError(
                    f"the log was forked: it does not extend the tree of size {old} that was witnessed"
                )
            if seen is None:
                raise remote.refusal(self.url, status, body)
            if seen > size:
                newest = parse_checkpoint(log.latest()).size
                if seen > newest:
                    raise EvidenceError(
                        f"the log was rolled back: size {seen} was witnessed, and it has {newest}"
                    )
                break
            old = seen
        raise _Overtaken(f"{self.place()} was sent newer checkpoints meanwhile")

    def held(self, log: Log) -> Iterable[Checkpoint]:
        """The protocol has no reading call, so the witness is asked to cosign the newest checkpoint."""
        for _ in range(_ROUNDS):
            note = log.latest()
            try:
                signed = self.pin.check(self.submit(note, log), note).time
            except _Overtaken:
                continue
            if signed is None or datetime.now(UTC) - signed > FRESH:  # anyone on the way can repeat a reply
                raise Unavailable(f"{self.place()} answered with an old cosignature, of {signed}")
            return [parse_checkpoint(note)]
        raise Unavailable(f"{self.place()} keeps being sent newer checkpoints")

    def _cosignature(self, body: bytes, note: str) -> bytes:
        verifier = self.pin.verifier()
        try:
            for signature in filter(verifier.is_named_in, parse_signatures(body.decode(errors="replace"))):
                self.pin.check(signature.line().encode(), note)
                return signature.line().encode()
        except EvidenceError as error:  # a faulty witness says nothing against the log
            raise Unavailable(f"{self.place()}: {error}") from None
        raise Unavailable(f"{self.place()} did not sign with the key {self.pin.key}")


class _Overtaken(Unavailable):
    pass


def connect(name: str, url: str, key: str) -> WitnessAnchor:
    return WitnessAnchor(
        WitnessPin(name, str(WitnessPin(name, key.strip()).verifier())), remote.checked_url(url)
    )
