"""Recall and precision of `pii()` on labelled text, and the cost of capture and masking.

Run: make bench ONLY=masking
"""

import gzip
import json
import time
from collections import Counter

from workload import SHARED

from execproof.policies.functions.detect import KINDS, find
from execproof.policies.functions.pii import pii
from execproof.producers.capture import capture
from execproof.producers.importers.files import read_conversations
from execproof.producers.masking import mask
from execproof.schemas.events import ACTION, ANSWER, OBSERVATION

LABELS = {
    "CREDIT_CARD": "card",
    "IBAN_CODE": "iban",
    "EMAIL_ADDRESS": "email",
    "US_SSN": "national_id",
    "PHONE_NUMBER": "phone",
}
HOSTILE = [
    "1",
    "1 ",
    "4111 ",
    "4111111111111111 ",
    "a@",
    "a@b.",
    "a.",
    "password=",
    'password:"',
    "token: a ",
    "\\",
    "\\n",
    "://a:",
    "://a:b@",
    "eyJ",
    "sk-",
    "GB29",
    "GB29 ",
    "card ",
    "curl ",
    "Bearer ",
    "-----BEGIN PRIVATE KEY",
    "[masked card]",
    "eyJ-mysql-",
    "a,password\n",
    "password\\n",
    '"pwd":[',
    "password) values (",
]


def accuracy(path):
    """For each kind: labelled spans, those wholly covered, spans reported, and those on a right label."""
    counts = {kind: Counter() for kind in KINDS}
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        for record in map(json.loads, lines):
            found = find(record["full_text"], KINDS)
            labelled = [
                (span["start_position"], span["end_position"], LABELS[span["entity_type"]])
                for span in record["spans"]
                if span["entity_type"] in LABELS
            ]
            for start, end, kind in labelled:
                counts[kind]["labelled"] += 1
                counts[kind]["covered"] += any(
                    a <= start and end <= b and kind in kinds for a, b, kinds in found
                )
            for start, end, kinds in found:
                for kind in kinds:
                    counts[kind]["reported"] += 1
                    counts[kind]["right"] += any(a < end and start < b and kind == k for a, b, k in labelled)
    return counts


def microseconds(function, values):
    started = time.process_time()
    for value in values:
        function(value)
    return (time.process_time() - started) / len(values) * 1e6


def main(data):
    for kind, counts in accuracy(data / "pii" / "presidio-synth.jsonl.gz").items():
        print(kind, dict(counts))
    steps = [step for found in read_conversations(sorted(data.glob("traces/*.gz"))) for step in found.steps]
    for kind in ACTION, OBSERVATION, ANSWER:
        values = [step.value for step in steps if step.kind == kind]
        for name, function in ("capture and mask", lambda value: mask(capture(value))), ("pii", pii):
            print(f"{kind}, {name}: {min(microseconds(function, values) for _ in range(3)):.1f} µs")
    for unit in HOSTILE:
        texts = [
            "password=x 4111111111111111 a@b.com " + unit * (size // len(unit)) for size in (20_000, 200_000)
        ]
        small, large = (
            microseconds(lambda text: mask(text, personal=True), [text]) / len(text) for text in texts
        )
        print(f"{unit!r} repeated: {small:.2f} µs a character at 20 KB, {large:.2f} at 200 KB")


if __name__ == "__main__":
    main(SHARED / "data")
