"""An agent that asks the gateway before each call. It imports nothing of execproof's."""

import httpx
from local_gateway import local_gateway


def refund(order, amount):
    return f"paid {amount} for order {order}"


def guarded(agent, tool, **params):
    """Returns what the model is told."""
    decision = agent.post("/v1/calls", json={"tool": tool.__name__, "params": params})
    if decision.status_code != 200:
        return decision.json()["message"]
    result = tool(**params)
    judged = agent.post(f"/v1/calls/{decision.json()['id']}/result", json={"result": result})
    return result if judged.status_code == 200 else judged.json()["message"]


def client(url, token):
    return httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=60)


with local_gateway("--trust", "example") as (url, token), client(url, token) as backend:
    # The backend knows who the user is. The agent gets a token that is good for this trace alone.
    trace = backend.post("/v1/runs", json={"user": "u1"}).raise_for_status().json()
    run = f"/v1/runs/{trace['trace_id']}"
    backend.post(f"{run}/events", json={"kind": "instruction", "text": "Refund order 123"}).raise_for_status()
    with client(url, trace["token"]) as agent:
        print(guarded(agent, refund, order="123", amount=900))
        print(guarded(agent, refund, order="123", amount=80))
    backend.delete(run).raise_for_status()
