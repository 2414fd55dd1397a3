"""The cost of one decision, beside other engines on the same rules and calls.

    pip install cedarpy regopy agent-governance-toolkit-core
    python benchmarks/decision.py [--json]

Rule n forbids tool n an amount above 500. Calls cycle through the tools with amounts that differ, and
one in ten is denied. Each engine's answers are checked before it is timed. Times are CPU microseconds,
the best of five rounds. A peer that is not installed is left out.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from execproof.policies.engine import Engine
from execproof.policies.sets import PolicySet
from execproof.policies.state.memory import MemoryState
from execproof.policies.state.sqlite import SqliteState
from execproof.policies.step import Step

LIMIT = 500
CALLS = 1000
ROUNDS = 5


def policy_text(rules, counted=False):
    lines = ["policies:", "  - {policy_id: any, effect: ALLOW}"]
    for n in range(rules):
        lines += [f"  - policy_id: p{n}", f"    target: action.name == 'tool{n}'", "    effect: DENY"]
        lines += ["    conditions:", f"      - action.params.amount <= {LIMIT}"]
        lines += ["      - context.spent + action.params.amount <= 1000000000"] * counted
    if counted:
        lines += ["counters: [{name: spent, add: action.params.amount, per: context.user.id, window: day}]"]
    return "\n".join(lines)


def execproof(rules, state=None):
    engine = Engine(PolicySet.parse(policy_text(rules, state is not None)), state or MemoryState())
    context, now = {"user": {"id": "u1"}}, time.time_ns() // 1000

    def allows(tool, amount):
        step = Step("action", tool, {"amount": amount}, "agent", context, None, "trace", now)
        return not engine.decide(step, os.urandom(8).hex() if state else "").blocked

    return allows


def cedar(rules):
    import cedarpy

    def compiled(numbers):
        forbids = [
            f'forbid(principal, action == Action::"tool{n}", resource) when {{ context.amount > {LIMIT} }};'
            for n in numbers
        ]
        return cedarpy.PolicySet.from_str("\n".join(["permit(principal, action, resource);", *forbids]))

    by_tool = {f"tool{n}": compiled([n]) for n in range(rules)}
    entities = cedarpy.Entities.from_json_str("[]")

    def allows(tool, amount):
        request = {"principal": 'Agent::"a"', "action": f'Action::"{tool}"', "resource": 'Tool::"t"'}
        request["context"] = {"amount": amount}
        return cedarpy.is_authorized(request, by_tool[tool], entities).allowed

    return allows


def rego(rules):
    import regopy

    def compiled(n):
        interpreter = regopy.Interpreter()
        forbids = f'allow := false if {{\n input.tool == "tool{n}"\n input.amount > {LIMIT}\n}}'
        interpreter.add_module("rules", f"package rules\ndefault allow := true\n{forbids}")
        return interpreter, interpreter.build(None, ["rules/allow"])

    by_tool = {f"tool{n}": compiled(n) for n in range(rules)}

    def allows(tool, amount):
        interpreter, bundle = by_tool[tool]
        interpreter.set_input(regopy.Input({"tool": tool, "amount": amount}))
        return "true" in str(interpreter.query_bundle_entrypoint(bundle, "rules/allow"))

    return allows


def agt(rules):
    from agent_os.policies.evaluator import PolicyEvaluator
    from agent_os.policies.schema import PolicyDocument

    # One of its rules tests one field, so the tool's name goes into the field's.
    conditions = [{"field": f"tool{n}_amount", "operator": "gt", "value": LIMIT} for n in range(rules)]
    forbids = [{"name": each["field"], "condition": each, "action": "deny"} for each in conditions]
    evaluator = PolicyEvaluator([PolicyDocument(rules=forbids, defaults={"action": "allow"})])
    return lambda tool, amount: evaluator.evaluate({f"{tool}_amount": amount}).allowed


def measure(allows, rules):
    chance = random.Random(1)
    calls = [(f"tool{n % rules}", chance.randint(1, LIMIT) + LIMIT * (n % 10 == 0)) for n in range(CALLS)]
    if any(allows(tool, amount) != (amount <= LIMIT) for tool, amount in calls):
        raise SystemExit("an engine gave a wrong answer")
    rounds = []
    for _ in range(ROUNDS):
        start = time.process_time()
        for tool, amount in calls:
            allows(tool, amount)
        rounds.append(time.process_time() - start)
    return round(min(rounds) / CALLS * 1e6, 1)


def run():
    results = {f"execproof, {rules} policies": measure(execproof(rules), rules) for rules in (4, 200, 2000)}
    with tempfile.TemporaryDirectory() as folder:
        state = SqliteState(Path(folder) / "state.db")
        results["execproof, 200 policies and a SQLite counter"] = measure(execproof(200, state), 200)
        state.close()
    for name, peer in {
        "cedarpy, indexed by tool": cedar,
        "regopy, indexed by tool": rego,
        "AGT": agt,
    }.items():
        try:
            results[f"{name}, 200 policies"] = measure(peer(200), 200)
        except ImportError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    start = time.process_time()
    PolicySet.parse(policy_text(2000))
    results["execproof, loading 2000 policies"] = round((time.process_time() - start) * 1e6)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true")
    if parser.parse_args().json:
        print(json.dumps(run(), indent=2))
    else:
        for name, micros in run().items():
            print(f"{name:<48}{micros:>10} µs")
