"""The cost of one decision, beside other engines on the same rules and calls.

Rule n forbids tool n an amount above 500. Calls cycle through the tools with amounts that differ, and
one in ten is denied. Each engine's answers are checked before it is timed.
"""

import itertools
import random
import time

from workload import compare, report, scratch_home

from execproof.policies.engine import Engine
from execproof.policies.sets import PolicySet
from execproof.policies.state import open_state
from execproof.policies.step import Step
from execproof.schemas.settings import load_settings

LIMIT = 500
CALLS = 2000


def policy_text(rules, counted=False, distinct=False):
    """With `distinct`, limits differ by a fraction, so that no two rules share a compiled program."""
    lines = ["policies:", "  - {policy_id: any, effect: ALLOW}"]
    for n in range(rules):
        lines += [f"  - policy_id: p{n}", f"    target: action.name == 'tool{n}'", "    effect: DENY"]
        lines += ["    conditions:", f"      - action.params.amount <= {LIMIT}" + f".{n:04}" * distinct]
        lines += ["      - context.spent + action.params.amount <= 1000000000"] * counted
    if counted:
        lines += ["counters: [{name: spent, add: action.params.amount, per: context.user.id, window: day}]"]
    return "\n".join(lines)


def execproof(rules, **options):
    engine = Engine(PolicySet.parse(policy_text(rules, **options)), open_state(load_settings()))
    context, now, ids = {"user": {"id": "u1"}}, time.time_ns() // 1000, map(str, itertools.count())

    def allows(tool, amount):
        step = Step("action", tool, {"amount": amount}, "agent", context, None, "trace", now)
        return not engine.decide(step, next(ids), new_id=True).blocked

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


def contender(engine, rules, **options):
    allows, chance = engine(rules, **options), random.Random(1)
    calls = [(f"tool{n % rules}", chance.randint(1, LIMIT) + LIMIT * (n % 10 == 0)) for n in range(CALLS)]
    if any(allows(tool, amount) != (amount <= LIMIT) for tool, amount in calls):
        raise SystemExit("an engine gave a wrong answer")

    def run():
        for tool, amount in calls:
            allows(tool, amount)
        return CALLS

    return run


def by_size():
    contenders = {f"{rules:,} policies": contender(execproof, rules) for rules in (4, 200, 2000)}
    contenders["2,000 policies, each with another limit"] = contender(execproof, 2000, distinct=True)
    contenders["200 policies and a durable counter"] = contender(execproof, 200, counted=True)
    report("One decision, by the size of the set", compare(contenders, 21), "us", "4 policies")


def beside_peers():
    peers = {"cedarpy, indexed by tool": cedar, "regopy, indexed by tool": rego, "AGT": agt}
    engines = {"execproof": execproof, **peers}
    figures = compare({name: contender(engine, 200) for name, engine in engines.items()})
    report("One decision among 200 policies", figures, "us", min(peers, key=figures.get))


def loading():
    text, start = policy_text(2000), time.process_time()
    PolicySet.parse(text)
    report("Loading a set", {"2,000 policies": (time.process_time() - start) * 1e3}, "ms")


if __name__ == "__main__":
    with scratch_home():
        loading()
        by_size()
        beside_peers()
