"""The policy editor's routes. Only saving changes anything."""

import difflib
import re
import time
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Response
from pydantic import Field

from execproof.audit.backtest import backtest
from execproof.audit.dashboard import policy_files
from execproof.audit.dashboard.context import Asked, Period, Reply, Shared, Term, needs
from execproof.audit.dashboard.rewriting import with_rule
from execproof.audit.dashboard.rules import Rule, rule_of
from execproof.audit.dashboard.sessions import Person
from execproof.policies.check import review
from execproof.policies.sets import PolicySet
from execproof.policies.yamlfile import MAX_FILE_BYTES, read_text
from execproof.schemas.errors import InputError
from execproof.schemas.events import policy_digest
from execproof.schemas.tokens import EDITOR

BACKTEST_SECONDS = 60  # embedded, other commands wait for the store meanwhile
LISTED_CHANGES = 100

router = APIRouter(prefix="/api")

Text = Annotated[str, Field(max_length=MAX_FILE_BYTES)]


class Draft(Asked):
    text: Text
    base: Text | None = None  # what to show the diff from


class RuleChange(Asked):
    text: Text
    rule: Rule | None = None
    replacing: str | None = None


class Trial(Period):
    text: Text
    agent: Term = ""


class Save(Asked):
    text: Text
    version: str
    comment: str = Field("", max_length=1000)


@router.get("/policies")
def list_files(shared: Shared) -> Response:
    return Reply({"files": list(policy_files.editable(shared))})


@router.get("/policies/{name}")
def read_file(shared: Shared, name: str) -> Response:
    text = read_text(policy_files.locate(shared, name))
    return Reply({"name": name, "text": text, "version": policy_digest(text)})


@router.get("/policies/{name}/history")
def read_history(shared: Shared, name: str) -> Response:
    return Reply({"saves": policy_files.history(shared, name)})


@router.put("/policies/{name}")
def save_file(shared: Shared, person: Annotated[Person, needs(EDITOR)], name: str, save: Save) -> Response:
    version = policy_files.save(shared, name, save.text, save.version, person.name, save.comment)
    return Reply({"version": version})


@router.post("/drafts/check")
def check_draft(draft: Draft) -> Response:
    found = _examine(draft.text)
    if draft.base is not None:
        lines = difflib.unified_diff(_lines(draft.base), _lines(draft.text), lineterm="")
        found["diff"] = list(lines)[2:]
    return Reply(found)


@router.post("/drafts/rule")
def change_rule(change: RuleChange) -> Response:
    return Reply({"text": with_rule(change.text, change.rule, change.replacing)})


@router.post("/drafts/backtest")
def backtest_draft(shared: Shared, trial: Trial) -> Response:
    policies = PolicySet.parse(trial.text, "the draft")
    deadline = time.monotonic() + BACKTEST_SECONDS

    def stop_if_late(events: int) -> None:
        if time.monotonic() > deadline:
            raise InputError(
                f"the backtest needs over {BACKTEST_SECONDS} seconds;"
                " choose a shorter period, or run: execproof policy backtest"
            )

    if not shared.backtesting.acquire(blocking=False):
        raise HTTPException(429, "another backtest is running; try again when it ends")
    try:
        with shared.access.use() as store:
            return Reply(
                backtest(
                    store,
                    policies,
                    since=trial.start,
                    until=trial.end,
                    agent=trial.agent or None,
                    max_changes=LISTED_CHANGES,
                    progress=stop_if_late,
                )
            )
    finally:
        shared.backtesting.release()


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n")


def _examine(text: str) -> dict[str, Any]:
    try:
        policies = PolicySet.parse(text, "")
    except InputError as error:
        line, message = re.findall(r"^(?::(\d+))?:? ?(.*)", str(error), re.DOTALL)[0]
        return {
            "valid": False,
            "remarks": [{"line": int(line or 1), "severity": "error", "message": message}],
        }
    return {
        "valid": True,
        "remarks": review(policies, time.time_ns() // 1000),
        "counters": [f"context.{name}" for name in policies.counters],
        "rules": [
            {
                "rule": rule_of(form).model_dump(),
                "line": policies.document.line(("policies", index)),
                "stage": form.stage,
                "mode": form.mode,
                "target": form.target,
            }
            for index, form in enumerate(policies.form.policies)
        ],
    }
