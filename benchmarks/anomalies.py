"""Scores public traces with models trained on others, under many ways to split them.

Run: make bench ONLY=anomalies
"""

import random
import time
from collections import Counter
from hashlib import sha256
from pathlib import Path

from workload import SHARED

from execproof.producers.importers.files import read_conversations
from execproof.schemas.events import ACTION, ALLOW, UNTIMED, Event, to_json
from execproof.streams.anomaly import PREFIX, Scorer
from execproof.streams.anomaly_training import train

RUNAWAY_CALLS = 90


def load(folder):
    """Each conversation's id, with its calls as (tool, arguments, time)."""
    return {
        conversation.id: [(s.tool, to_json(s.value), None) for s in conversation.steps if s.kind == ACTION]
        for conversation in read_conversations(sorted(Path(folder).glob("*.jsonl.gz")))
    }


def events(agent, calls):
    return [
        Event(b"", b"", 0, time or 0, ACTION, agent, tool, ALLOW, 0 if time else UNTIMED, b"salt", b"", args)
        for tool, args, time in calls
    ]


def kinds(model, calls):
    scorer = Scorer(model, "")
    return {found.policy_id.removeprefix(PREFIX) for e in events("agent", calls) for found in scorer.feed(e)}


def file_of(name):
    return name.split("/")[0]


def source_of(name):
    return name.split("-")[0]


def domain_of(name):
    return name.split("/")[1] if source_of(name) == "agentdojo" else name.split("-")[1]


def model_of(name):
    return file_of(name).split("-", 1 if source_of(name) == "agentdojo" else 2)[-1]


def half_of(name):
    return sha256(name.encode()).digest()[0] % 2


def splits(traces):
    """Each kind of split, with its pairs of (names to train on, names to score)."""
    names, chance = set(traces), random.Random(1)
    for label, group_of in (
        ("half", half_of),
        ("file", file_of),
        ("model", model_of),
        ("domain", domain_of),
        ("source", source_of),
    ):
        groups = [{n for n in names if group_of(n) == group} for group in sorted(set(map(group_of, names)))]
        yield f"All but one {label}; that one", [(names - group, group) for group in groups]
        if label != "half":
            yield f"One {label}; all others", [(group, names - group) for group in groups]
        if label in ("domain", "source"):
            yield f"One {label}; one other", [(a, b) for a in groups for b in groups if a is not b]
    files = sorted(set(map(file_of, names)))
    drawn = [chance.sample(files, chance.randint(3, 15)) for _ in range(40)]
    groups = [{name for name in names if file_of(name) in some} for some in drawn]
    yield "3 to 15 files at random; the others", [(group, names - group) for group in groups]


def measure(traces, pairs):
    """Counts over the splits that give a model, and each one's share of other conversations flagged."""
    counts, shares = Counter(), []
    for learnt, scored in pairs:
        model, _ = train(("agent", traces[name]) for name in learnt)
        if model.agents:
            here = Counter()
            for name in scored:
                group = "runaways" if len(traces[name]) > RUNAWAY_CALLS else "others"
                here.update({group: 1, f"{group} flagged": bool(kinds(model, traces[name]))})
            counts.update(here)
            shares.append(here["others flagged"] / here["others"])
    return counts, shares


def row(label, counts, shares):
    return (
        f"| {label} | {len(shares)} | {counts['runaways flagged']} of {counts['runaways']} "
        f"| {counts['others flagged'] / counts['others']:.1%} | {max(shares):.1%} |"
    )


def planted(traces):
    """How many held-out conversations are flagged once a fault is put into them."""
    model, _ = train(("agent", calls) for name, calls in traces.items() if half_of(name))
    held = [calls for name, calls in traces.items() if not half_of(name) and 5 <= len(calls) <= 20]
    faults = {
        **{f"last call {n} more times": lambda c, n=n: c + c[-1:] * n for n in (10, 15, 20)},
        "21 calls of an unknown tool": lambda c: c + [("wipe", b"%d" % n, None) for n in range(21)],
        "calls reversed": lambda c: c[::-1],
    }
    for label, change in faults.items():
        print(f"{label}: {sum(bool(kinds(model, change(calls))) for calls in held)} of {len(held)}")
    replayed = [events("agent", calls) for calls in traces.values()]
    started = time.process_time()
    for trace in replayed:
        scorer = Scorer(model, "")
        for event in trace:
            scorer.feed(event)
    print(f"{(time.process_time() - started) / sum(map(len, replayed)) * 1e6:.1f} µs a call")


if __name__ == "__main__":
    loaded = load(SHARED / "data" / "traces")
    for name, pairs in splits(loaded):
        print(row(name, *measure(loaded, pairs)))
    planted(loaded)
