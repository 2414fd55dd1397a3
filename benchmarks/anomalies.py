"""Scores held-out public traces with a model trained on the others.

Run: python benchmarks/anomalies.py ../shared/data/traces
"""

import sys
import time
from collections import Counter
from hashlib import sha256
from pathlib import Path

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
        Event(
            b"",
            b"",
            0,
            time or 0,
            ACTION,
            agent,
            tool,
            ALLOW,
            0 if time else UNTIMED,
            b"salt",
            b"",
            arguments,
        )
        for tool, arguments, time in calls
    ]


def held_out(traces, agent_of, fold_of):
    """Each trace's findings under a model that saw nothing of its fold."""
    found = {}
    for fold in set(map(fold_of, traces)):
        model, _ = train((agent_of(name), calls) for name, calls in traces.items() if fold_of(name) != fold)
        for name, calls in traces.items():
            if fold_of(name) == fold:
                scorer = Scorer(model, "")
                found[name] = [
                    finding for event in events(agent_of(name), calls) for finding in scorer.feed(event)
                ]
    return found


def one_agent(name):
    return "agent"


def by_domain(name):
    source, second = name.split("/")[:2]
    return second if source.startswith("agentdojo") else source.split("-")[1]


def halves(name):
    return sha256(name.encode()).digest()[0] % 2


def by_file(name):
    return name.split("/")[0]


def main(folder):
    traces = load(folder)
    runaways = {name for name, calls in traces.items() if len(calls) > RUNAWAY_CALLS}
    for agent_of in one_agent, by_domain:
        for fold_of in halves, by_file:
            flagged = {name: found for name, found in held_out(traces, agent_of, fold_of).items() if found}
            others = flagged.keys() - runaways
            kinds = Counter(
                finding.policy_id.removeprefix(PREFIX) for name in others for finding in flagged[name]
            )
            print(
                f"{agent_of.__name__}, {fold_of.__name__}: "
                f"{len(runaways & flagged.keys())} of {len(runaways)} "
                f"runaways, {len(others)} of {len(traces) - len(runaways)} others: {dict(kinds)}"
            )
    shifted = {name: calls for name, calls in traces.items() if by_domain(name) in ("retail", "airline")}
    scored = held_out(shifted, one_agent, by_domain)
    airline = [bool(scored[name]) for name in scored.keys() - runaways if by_domain(name) == "airline"]
    print(f"trained on retail: {sum(airline)} of {len(airline)} other airline conversations")
    for name, found in sorted(held_out(traces, one_agent, halves).items()):
        for finding in found:
            print(f"  {name} ({len(traces[name])} calls): {finding.reason}")
    model, _ = train(("agent", calls) for calls in traces.values())
    replayed = [events("agent", calls) for calls in traces.values()]
    started = time.process_time()
    for trace in replayed:
        scorer = Scorer(model, "")
        for event in trace:
            scorer.feed(event)
    print(f"{(time.process_time() - started) / sum(map(len, replayed)) * 1e6:.1f} µs a call")


if __name__ == "__main__":
    main(sys.argv[1])
