"""Policy sets: loading, checking and indexing by tool."""

import os
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from execproof.policies.compiler import Compiler
from execproof.policies.counters import Counter
from execproof.policies.expressions import Expression
from execproof.policies.forms import Location
from execproof.policies.models import CounterForm, PolicyForm, SetForm
from execproof.policies.rules import Plan, Policy
from execproof.policies.semantics import functions_in, own_rules
from execproof.policies.yamlfile import Document, read_text
from execproof.schemas.errors import InputError, suggest
from execproof.schemas.events import ALLOW, policy_digest

MAX_PLANS = 8192  # stage and tool pairs whose plans are kept


class PolicySet:
    """A checked policy file. It never changes, and threads may share it."""

    def __init__(self, text: str, place: str) -> None:
        self.document = Document(text, place)
        self.form = self.document.validate(SetForm)
        self.text, self.place, self.digest = text, place, policy_digest(text)
        self.name, self.combine = self.form.policy_set, self.form.combine
        self.shadow = self.form.mode == "shadow"
        self._check_names()
        self._compiler = Compiler(counter.name for counter in self.form.counters)
        self.policies = {
            form.policy_id: self._policy(form, index) for index, form in enumerate(self.form.policies)
        }
        self.counters = {
            form.name: self._counter(form, index) for index, form in enumerate(self.form.counters)
        }
        policies = self.policies.values()
        self.stages = {"action", *(p.form.stage for p in policies), *(c.stage for c in self.form.counters)}
        self.allows_calls = any(p.effect == ALLOW and p.form.stage == "action" for p in policies)
        parts: list[Policy | Counter] = [*policies, *self.counters.values()]
        self.rules = own_rules(functions_in(one for part in parts for one in part.expressions))
        self.uses_opa = any(policy.form.opa for policy in policies)
        for policy in policies:
            for name in policy.counters if policy.votes else ():
                self.counters[name].enforced = True
        self._index_history()
        self.plan: Callable[[str, str], Plan] = lru_cache(MAX_PLANS)(self._plan)

    @classmethod
    def parse(cls, text: str, place: str = "<policies>") -> "PolicySet":
        """Raises InputError, naming `place` and the line."""
        return cls(text, place)

    def shared_state(self) -> str | None:
        """What, if anything, in this set needs state that outlasts a trace."""
        for counter in self.counters.values():
            if counter.window != "trace":
                return f"the counter {counter.name}"
        return "session history" if self.session_history else None

    def _plan(self, stage: str, tool: str) -> Plan:
        policies = [policy for policy in self.policies.values() if policy.form.stage == stage]
        return Plan(stage, tool, policies, list(self.counters.values()))

    def _index_history(self) -> None:
        def calls(policies: list[Policy]) -> set[tuple[str, str | None, str | None]]:
            return {call for policy in policies for part in policy.expressions for call in part.history}

        policies = list(self.policies.values())
        self.session_history = any(span != "trace" for _, span, _ in calls(policies))
        self.history_tools = {tool for _, _, tool in calls(policies)}
        inline = calls([policy for policy in policies if policy.form.mode != "audit"])
        self.trace_history = {(fact, tool) for fact, _, tool in inline}  # a tool of None is any tool
        self.history_enforced = bool(calls([policy for policy in policies if policy.votes]))

    def _check_names(self) -> None:
        first: dict[str, int] = {}
        for index, policy in enumerate(self.form.policies):
            if first.setdefault(policy.policy_id, index) != index:
                line = self.document.line(("policies", first[policy.policy_id]))
                problem = f"the policy id {policy.policy_id!r} is already used on line {line}"
                raise self.document.error(("policies", index, "policy_id"), problem)
        names = sorted((f"{counter.name}.", index) for index, counter in enumerate(self.form.counters))
        for (earlier, _), (name, index) in pairwise(names):
            if name.startswith(earlier):
                problem = f"the counter {name[:-1]!r} clashes with the counter {earlier[:-1]!r}"
                raise self.document.error(("counters", index, "name"), problem)
        for name, index in names:
            if name in ("user.", "user.id."):
                raise self.document.error(("counters", index, "name"), "that name would hide the user's id")

    def _compile(self, source: str, stage: str, location: Location, boolean: bool = True) -> Expression:
        try:
            expression = self._compiler.compile(source, stage, boolean=boolean)
        except ValueError as error:
            raise self.document.error(location, str(error)) from None
        if location[0] == "counters" and (expression.history or any(f.counter for f in expression.fields)):
            raise self.document.error(location, "a counter cannot depend on counters or on history")
        return expression

    def _policy(self, form: PolicyForm, index: int) -> Policy:
        here = ("policies", index)
        conditions = [
            self._compile(source, form.stage, (*here, "conditions", number))
            for number, source in enumerate(form.conditions)
        ]
        return Policy(form, index, self._compile(form.target, form.stage, (*here, "target")), conditions)

    def _counter(self, form: CounterForm, index: int) -> Counter:
        here = ("counters", index)
        per = [
            self._compile(source, form.stage, (*here, "per", n), False) for n, source in enumerate(form.per)
        ]
        target = self._compile(form.target, form.stage, (*here, "target"))
        return Counter(form, target, self._compile(form.add, form.stage, (*here, "add"), False), per)


def policy_files(path: Path) -> list[Path]:
    """The file itself, or a folder's YAML files, without test cases (`*.test.yaml`) and hidden files."""
    if not path.is_dir():
        return [path]
    return [file for file in yaml_files(path) if not is_test_file(file)]


def yaml_files(folder: Path) -> list[Path]:
    try:
        files = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    return [file for file in files if file.suffix.lower() in (".yaml", ".yml") and file.name[0] not in ".#"]


def is_test_file(file: Path) -> bool:
    return file.stem.lower().endswith(".test")


def load_all(path: str | os.PathLike[str]) -> dict[str, PolicySet]:
    """Every set in a file or folder, by name."""
    sets: dict[str, PolicySet] = {}
    for file in policy_files(Path(path)):
        found = PolicySet(read_text(file), str(file))
        if sets.setdefault(found.name, found) is not found:
            problem = f"the set {found.name!r} is also defined in {sets[found.name].place}"
            raise found.document.error(("policy_set",), problem)
    if not sets:
        raise InputError(f"{path}: the folder holds no policy file (*.yaml or *.yml)")
    return sets


def load_policies(path: str | os.PathLike[str], name: str | None = None) -> PolicySet:
    """The set in a file, or the named one of a folder's sets."""
    sets = load_all(path)
    if name is None and len(sets) > 1:
        raise InputError(f"{path}: the folder holds several policy sets; name one of {', '.join(sets)}")
    if name is not None and name not in sets:
        raise InputError(f"{path}: no policy set is named {name!r}; {suggest(name, sets)}")
    return sets[name or next(iter(sets))]
