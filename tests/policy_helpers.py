"""Short ways to write policy sets and steps in tests."""

import json
import secrets
import time
from pathlib import Path

from execproof.policies.engine import Engine
from execproof.policies.sets import PolicySet
from execproof.policies.state.memory import MemoryState
from execproof.policies.step import Step

EXAMPLES = Path(__file__).parent.parent / "examples" / "policies"
NOW = time.time_ns() // 1000
ALLOW_ALL = {"policy_id": "any", "effect": "ALLOW"}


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
