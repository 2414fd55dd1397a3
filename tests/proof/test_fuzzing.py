"""Seeded damage to each parser's input gives a clear refusal, within a cap on time and memory."""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from execproof.anchoring.bundle import verify_bundle
from execproof.anchoring.bundle_format import from_document
from execproof.anchoring.checkpoint import verify_checkpoint
from execproof.anchoring.trust import Trust, authentic
from execproof.schemas import wire
from execproof.schemas.errors import ExecproofError
from execproof.schemas.events import Run
from execproof.schemas.findings import Rejection, Violation
from execproof.streams.core import check_run

V1 = Path(__file__).parent.parent / "fixtures" / "v1"
ROUNDS = 1000
CPU_SECONDS = 1  # for one input
GROWTH_KIB = 200 << 10

HUGE_AVRO = (b"\xfe\xff\xff\xff\xff\xff\xff\xff\x7f", b"\xfe\xff\xff\xff\x0f", b"\xff" * 11, b"\x01")
PIECES = (*HUGE_AVRO, b"[" * 100_000, b"9" * 5000, b"\\ud800", b"\n\n", b"\0", b"\xe2\x80\x94 ", b'"')
VALUES = (
    None, True, -1, 2**61, 2**64, 1e400, "", "\ud800", "\udcc3\udca9", "0" * 63, "f" * 100_001, [], {}, [[]],
    "0001-01-01T00:00:00.000000Z", "9999-12-31T23:59:59.999999Z", "2027-01-01T00:00+01:00Z", ["a" * 64] * 999,
)  # fmt: skip


def damage_bytes(dice, data):
    data = bytearray(data)
    for _ in range(dice.choice((1, 1, 2, 8))):
        at, source = dice.randrange(len(data) + 1), dice.randrange(len(data) + 1)
        piece = dice.choice((dice.randbytes(1), dice.choice(PIECES), data[source : source + 40], b""))
        data[at : at + dice.choice((0, 1, 1, 1, 30, len(data)))] = piece
    return bytes(data)


def damage_json(dice, data):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    holder, key = dice.choice(list(places(document := json.loads(data))))
    text = holder[key]
    if isinstance(text, str) and dice.random() < 0.3:
        holder[key] = damage_bytes(dice, text.encode()).decode(errors="surrogateescape")
    else:
        holder[key] = dice.choice(VALUES)
    return json.dumps(document).encode()


def targets(scratch):
    """By name: a good input, and a parser that returns what a signature vouches for, or None."""
    trust, period = Trust.read(V1 / "trust.json"), (V1 / "period.json").read_bytes()
    document = json.loads(period)
    del document["exporter"]
    evidence = from_document(document)
    rows = evidence.traces[1].rows
    rows = rows[: next(row.seq for row in rows if row.signed) + 1]
    signed, blocked = rows[-1].signed, evidence.traces[1].rows[6]
    run = Run([row.event for row in rows], signed.key_id, False, signed.signature)
    log_keys, writers = trust.keys_of("log"), trust.keys_of("writer")

    def bundle(data):
        verify_bundle(text := data.decode(errors="replace"), trust)
        return json.loads(text)

    def trust_file(data):
        scratch.write_bytes(data)
        verify_bundle(period.decode(), Trust.read(scratch))

    def checkpoint(data):
        verify_checkpoint(data.decode(errors="replace"), trust.origin, log_keys.values(), sole=True)
        return data

    def entry(data):
        return authentic(0, wire.decode_entry(data), log_keys)

    def only(parse):
        return lambda data: parse(data) and None

    violation = Violation.of(blocked.findings[0], blocked.event, 6, "ann", "")
    return {
        "bundle": (period, bundle),
        "trust": ((V1 / "trust.json").read_bytes(), trust_file),
        "checkpoint": (evidence.checkpoints[0].note.encode(), checkpoint),
        "run": (wire.encode_run(run), lambda data: check_run(wire.decode_run(data), writers)),
        "entry": (wire.encode_entry(evidence.entries[0].entry), entry),
        "violation": (wire.encode_violation(violation), only(wire.decode_violation)),
        "rejection": (wire.encode_rejection(Rejection.of("why", "here", b"x")), only(wire.decode_rejection)),
    }


def fuzz(rounds, scratch):
    parsers, refused = targets(scratch), {}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for name, (good, parse) in parsers.items():
        meaning, refused[name] = parse(good), 0
        for seed in range(rounds):
            dice = random.Random(f"{name} {seed}")
            data = (damage_json if good[:1] == b"{" and seed % 2 else damage_bytes)(dice, good)
            began = time.process_time()
            try:
                assert parse(data) in (meaning, None), f"{name} {seed}: accepted with another meaning"
            except ExecproofError as refusal:
                assert 10 < len(str(refusal)) < 1000, f"{name} {seed}: {str(refusal)[:2000]}"
                refused[name] += 1
            assert time.process_time() - began < CPU_SECONDS, f"{name} {seed}: too slow"
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < GROWTH_KIB
    return refused


def test_damaged_input_is_refused_clearly():
    """In a process of its own, whose peak memory means something."""
    done = subprocess.run(
        [sys.executable, __file__, str(ROUNDS)], capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr[-3000:]
    refused = json.loads(done.stdout)
    assert len(refused) == 7
    assert min(refused.values()) > ROUNDS / 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(fuzz(int(sys.argv[1]), Path(folder) / "trust.json")))
