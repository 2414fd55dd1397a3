"""Asking an Open Policy Agent server, through its Data API."""

import os
import time
from typing import Any

import httpx
import msgspec

from execproof.policies.step import Step
from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json
from execproof.schemas.findings import to_datetime

TIMEOUT_SECONDS = 1.0
MAX_ANSWER_BYTES = 1 << 20


class Opa:
    """A password in the address, as in http://:TOKEN@host:8181, is sent as the bearer token."""

    def __init__(self, address: str) -> None:
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError("the opa setting must be an address such as http://127.0.0.1:8181")
        self._url = url.copy_with(username=None, password=None)
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if url.password:
            self._headers["Authorization"] = f"Bearer {url.password}"
        self._clients: dict[int, httpx.Client] = {}  # by process id: a fork must not share sockets

    def ask(self, rule: str, step: Step, counters: dict[str, Any]) -> bool | str:
        """The rule's answer, or why there is none."""
        try:
            body = to_json({"input": _input(step, counters)})
            answer = msgspec.json.decode(self._post(rule, body), type=dict[str, Any])
        except httpx.TimeoutException:
            return "OPA was too slow"
        except httpx.HTTPStatusError as error:
            return f"OPA answered with status {error.response.status_code}"
        except httpx.HTTPError:
            return "OPA cannot be reached"
        except (msgspec.MsgspecError, ValueError):
            return "OPA's answer cannot be read"
        if "result" not in answer:
            return "the rule is undefined"
        return answer["result"] if isinstance(answer["result"], bool) else "the rule is not true or false"

    def _post(self, rule: str, body: bytes) -> bytes:
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = httpx.Client(
                base_url=self._url, headers=self._headers, timeout=TIMEOUT_SECONDS, trust_env=False
            )
        deadline = time.monotonic() + TIMEOUT_SECONDS
        path = f"v1/data/{rule.replace('.', '/')}?strict-builtin-errors=true"
        with self._clients[os.getpid()].stream("POST", path, content=body) as response:
            response.raise_for_status()
            answer = b""
            for chunk in response.iter_raw():
                answer += chunk
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("the answer is arriving too slowly")
                if len(answer) > MAX_ANSWER_BYTES:
                    raise ValueError("the answer is too large")
            return answer


def _input(step: Step, counters: dict[str, Any]) -> dict[str, Any]:
    return {
        "stage": step.stage,
        "action": {"name": step.tool, "params": step.params, "cost": step.cost or 0},
        "agent": step.agent,
        "context": step.context or {},
        "counters": counters,
        "session": step.session,
        "trace": {
            "last_instruction": step.last_instruction,
            "attempted": sorted(step.attempted),
            "succeeded": sorted(step.succeeded),
        },
        "result": step.result,
        "text": step.text,
        "now": None if step.now is None else to_datetime(step.now),
    }
