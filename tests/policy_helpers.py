"""Short ways to write policy sets and steps in tests."""

import json
import secrets
import time
from collections import namedtuple
from pathlib import Path

from execproof import Denied, Guard
from execproof.policies.engine import Engine
from execproof.policies.replay import TraceReplay
from execproof.policies.sets import PolicySet
from execproof.policies.state.memory import MemoryState
from execproof.policies.step import Step
from execproof.schemas.events import policy_digest
from execproof.schemas.keys import Keyring
from execproof.spool.reader import SpoolReader

EXAMPLES = Path(__file__).parent.parent / "examples" / "policies"
NOW = time.time_ns() // 1000
ALLOW_ALL = {"policy_id": "any", "effect": "ALLOW"}
CARD = "4111 1111 1111 1111"

Replayed = namedtuple("Replayed", "event findings outcome unevaluated")


def text_of(*policies, **top):
    return json.dumps({"policies": policies, **top}, indent=1)


def engine_of(*policies, state=None, **top):
    return Engine(PolicySet.parse(text_of(*policies, **top)), state or MemoryState())


def deny_unless(*conditions, **more):
    return {"policy_id": "rule", "effect": "DENY", "conditions": conditions, **more}


def call(params=None, tool="pay", user="u1", **more):
    defaults = {"agent": "agent", "context": {"user": {"id": user}}, "trace_id": "t1", "now": NOW}
    return Step("action", tool, params or {}, **defaults | more)


def decide(engine, step, **options):
    return engine.decide(step, secrets.token_hex(8), **options)


class Evidence:
    """What Guards have written to a home's spool, by trace id, and the findings that a replay makes of it."""

    def __init__(self, guard):
        current = guard.engine().policies  # a process records a set's text only once
        self._guard, self.traces, self.sets = guard, {}, {current.digest: current}

    def read(self):
        self._guard.flush()
        home = self._guard.settings.home
        for batch in SpoolReader(home / "spool", Keyring(home).writer_key()).batches(wait=60):
            for event in (event for run in batch.runs for event in run.events):
                if event.kind == "policy":
                    self.sets[policy_digest(event.value())] = PolicySet.parse(event.value())
                else:
                    self.traces.setdefault(event.trace_id.hex(), []).append(event)
            batch.done()
        return self

    def events(self, trace, kind=None):
        return [event for event in self.read().traces[trace.id] if kind in (None, event.kind)]

    def replay(self, events, audit=(), registered=None):
        """Each event with its findings, its outcome and the policies that could not be evaluated."""
        replay = TraceReplay(registered)
        return [
            Replayed(event, replay.feed(event, self.sets.get, audit), replay.outcome, replay.unevaluated)
            for event in events
        ]

    def findings(self, events=None, **options):
        """The id of each finding and whether it blocked, in these events or else in all traces."""
        traces = [events] if events else self.read().traces.values()
        steps = [step for events in traces for step in self.replay(events, **options)]
        return [(finding.policy_id, finding.blocked) for step in steps for finding in step.findings]


def guard_of(*policies, **top):
    return Guard(PolicySet.parse(text_of(*policies, **top)))


def attempt(guard, tool, result=None, **params):
    """Make a call, and return the ids of the policies that refused it."""
    try:
        guard.tool(lambda **_: result, name=tool)(**params)
    except Denied as denied:
        return denied.policy_ids
    return []
