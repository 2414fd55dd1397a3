"""Recall and precision of `pii()` on labelled text, and the cost of masking.

Run: make bench ONLY=masking
"""

import gzip
import json
import random
from collections import Counter

from workload import SHARED, compare, conversations, report

from execproof.policies.functions.detect import KINDS, find
from execproof.policies.functions.pii import pii
from execproof.producers.masking import mask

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


def each(function, values, count):
    def run():
        for value in values:
            function(value)
        return count

    return run


def real_calls():
    for title in ("retail", "airline", "agentdojo"):
        calls = [call for trace in conversations(f"*{title}*") for call in trace]
        values = [value for _, *both in calls for value in both]
        contenders = {function.__name__: each(function, values, len(calls)) for function in (mask, pii)}
        report(f"The arguments and result of a real {title} call", compare(contenders), "us")


def long_texts():
    text = "".join(result or "" for calls in conversations("*retail*") for _, _, result in calls)[: 10**6]
    texts = {
        "retail results": text,
        "with a card": f"{text} 4111111111111111",
        "with a password": f"{text} password=hunter2",
        "with a password in a list, so that all brackets are read": f'{text} ["password", "hunter2"]',
        "a CSV file with a column of passwords": "id,user,password\n"
        + "1001,ann@example.com,hunter2\n" * 5000,
    }
    contenders = {name: each(mask, [text], len(text) / 1000) for name, text in texts.items()}
    report("Masking a long text", compare(contenders, 3), "ns a character")


def hostile_texts():
    start = "password=x 4111111111111111 a@b.com "
    for size in 20_000, 200_000:
        contenders = {
            repr(unit): each(lambda text: mask(text, True), [start + unit * (size // len(unit))], size)
            for unit in HOSTILE
        }
        report(
            f"Masking every kind in {size // 1000} KB that repeat", compare(contenders, 1), "us a character"
        )


def random_ids(count=100_000):
    numbers = random.Random(0).sample(range(10**15, 10**16), count)
    shares = {
        name: 100 * sum(bool(mask({name: number})[2]) for number in numbers) / count
        for name in ("id", "value")
    }
    report("Random 16-digit numbers that are masked, by their field", shares, "%")


if __name__ == "__main__":
    for kind, counts in accuracy(SHARED / "data" / "pii" / "presidio-synth.jsonl.gz").items():
        print(kind, dict(counts))
    random_ids()
    real_calls()
    long_texts()
    hostile_texts()
