import json
import re
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from conformance.driver import CARD, POLICIES, recorded, steps, undecided
from evidence import rows
from in_process import command
from services.certificates import CertificateAuthority
from services.gateway import running_gateway
from services.processes import EXECPROOF, Process, wait_until

from execproof.gateway import holdings, limits
from execproof.producers.call import Call
from execproof.schemas.events import identity_of
from execproof.schemas.tokens import Tokens

UNLOCK = {"tool": "unlock", "params": {"door": 1}}
REFUND = {"tool": "refund", "params": {"order": "1", "amount": 400}}
CLOSE = {"tool": "close_account", "params": {"customer": "c7"}}
JSON = {"content-type": "application/json"}


@pytest.fixture
def gateway(guard):
    with running_gateway(guard, trusted={"shop"}, hosts={"gate.example.com"}) as running:
        yield running


def status(client, path, body=None, **options):
    return client.post(path, json=body, **options).status_code


def test_only_a_live_agent_token_opens_any_door(gateway):
    agent = gateway.client("bot")
    strangers = [gateway.client(token=each) for each in ("x", gateway.tokens.create("eve", ["viewer"]))]
    for path in "/v1/calls", "/v1/runs", "/v1/traces", "/mcp/x", "/v1/envoy/http/", "/openapi.json", "/x":
        assert [status(each, path, UNLOCK) for each in strangers] == [401, 401]
        assert status(agent, path, UNLOCK, headers={"authorization": ""}) == 401
    assert strangers[0].get("/healthz").status_code == 200
    assert status(agent, "/v1/calls", UNLOCK) == 200
    gateway.tokens.revoke("bot")
    assert status(agent, "/v1/calls", UNLOCK) == 401
    assert {event.agent for event in recorded(gateway.guard)} == {"bot"}


def test_other_hosts_and_web_pages_are_refused(gateway):
    agent = gateway.client("bot")
    expected = {"gate.example.com:1": 200, "[::1]:1": 200, "LOCALHOST": 200, "localhost.example.com": 421}
    assert {host: status(agent, "/v1/calls", UNLOCK, headers={"host": host}) for host in expected} == expected
    assert status(agent, "/v1/calls", UNLOCK, headers={"origin": "http://localhost"}) == 403


def test_only_a_trusted_agent_says_who_the_user_is(gateway):
    bot, shop = gateway.client("bot"), gateway.client("shop")
    for claim in {"user": "u1"}, {"context": {"role": "senior"}}, {"trace_id": "ab" * 16}:
        assert "--trust" in bot.post("/v1/runs", json=claim).json()["message"]
        assert status(shop, "/v1/runs", claim) == 200
    assert status(shop, "/v1/runs", {"trace_id": f"00-{'ab' * 16}-{'1' * 16}-01"}) == 409
    assert (
        status(shop, "/v1/runs", {"agent": "bot"}) == status(shop, "/v1/calls", UNLOCK | {"user": "u"}) == 400
    )
    assert status(bot, "/v1/runs", {"session": "s1"}) == status(shop, "/v1/runs", {"session": "s1"}) == 200
    starts = [event for event in recorded(gateway.guard) if event.kind == "start"]
    assert [(event.agent, identity_of(event)[1]) for event in starts[-2:]] == [
        ("bot", "bot/s1"),
        ("shop", "s1"),
    ]


def test_a_client_touches_only_its_own_traces_calls_and_approvals(gateway):
    shop = gateway.client("shop")
    mine, other = (shop.post("/v1/runs", json={"user": user}).json() for user in ("u1", "u2"))
    inside = {"trace_id": mine["trace_id"]}
    call = shop.post("/v1/calls", json=UNLOCK | inside).json()["id"]
    approval = shop.post("/v1/calls", json=CLOSE | inside).json()["approval_id"]
    gateway.guard.approvals.approve(approval, "dana")

    def attempts(client):
        return [
            status(client, "/v1/calls", UNLOCK | inside),
            status(client, f"/v1/calls/{call}/result", {"result": 1}),
            status(client, f"/v1/runs/{mine['trace_id']}/events", {"kind": "thought", "text": "x"}),
            client.get(f"/v1/approvals/{approval}").status_code,
            status(client, "/v1/calls", CLOSE | {"approval_id": approval}),
        ]

    for stranger in gateway.client("bot"), gateway.client(token=other["token"]):
        assert attempts(stranger) == [404] * 5
        stranger.delete(f"/v1/runs/{mine['trace_id']}")
    assert attempts(gateway.client(token=mine["token"])) == [200] * 5


def test_a_trace_token_does_no_more_than_act_in_its_trace(gateway):
    shop = gateway.client("shop")
    first, second = (shop.post("/v1/runs").json() for _ in range(2))
    agent, path = gateway.client(token=first["token"]), f"/v1/runs/{first['trace_id']}"
    assert agent.post("/v1/calls", json=UNLOCK).json()["trace_id"] == first["trace_id"]
    assert status(agent, "/v1/runs") == agent.delete(path).status_code == 403
    assert status(agent, f"{path}/events", {"kind": "instruction", "text": "yes, do it"}) == 403
    assert shop.delete(path).status_code == shop.delete(path).status_code == 204
    assert status(agent, "/v1/calls", UNLOCK) == 401
    agent = gateway.client(token=second["token"])
    assert status(agent, "/v1/calls", UNLOCK) == 200
    gateway.token("shop")  # replaces the token that opened the trace
    assert status(agent, "/v1/calls", UNLOCK) == 401


def test_a_retry_is_neither_recorded_nor_counted_again(gateway):
    shop = gateway.client("shop")
    opened = [shop.post("/v1/runs", json={"user": "u1"}, headers={"idempotency-key": "t"}) for _ in range(2)]
    assert opened[0].json() == opened[1].json()
    refund = REFUND | {"trace_id": opened[0].json()["trace_id"]}

    def decide(key):
        return shop.post("/v1/calls", json=refund, headers={"idempotency-key": key})

    with ThreadPoolExecutor(8) as pool:
        assert len({answer.json()["id"] for answer in pool.map(decide, "a" * 8)}) == 1
    assert [decide(key).status_code for key in "bcc"] == [200, 403, 403]
    assert status(shop, "/v1/calls", UNLOCK, headers={"idempotency-key": "a"}) == 409
    assert [step[2] for step in steps(recorded(gateway.guard), "action")] == ["ok", "ok", "blocked"]
    assert status(gateway.client("bot"), "/v1/calls", UNLOCK, headers={"idempotency-key": "a"}) == 200


def test_a_result_is_judged_once_and_cannot_be_swapped(gateway, monkeypatch):
    bot = gateway.client("bot")
    clean, card, faulty = (
        f"/v1/calls/{bot.post('/v1/calls', json=UNLOCK).json()['id']}/result" for _ in "123"
    )
    assert [status(bot, clean, {"result": text}) for text in ("ok", "ok", CARD)] == [200, 200, 409]
    assert [status(bot, card, {"result": CARD}) for _ in range(2)] == [403, 403]
    assert [step[2] for step in steps(recorded(gateway.guard), "observation")] == ["ok", "blocked"]
    with monkeypatch.context() as patch:
        patch.setattr(Call, "_observe", None)
        assert status(bot, faulty, {"result": CARD}) == 500
    assert status(bot, faulty, {"result": CARD}) == 403


def test_an_approval_is_spent_once_on_the_same_arguments(gateway):
    bot = gateway.client("bot")
    pending = bot.post("/v1/calls", json=CLOSE).json()
    resumed = CLOSE | {"approval_id": pending["approval_id"]}
    path = f"/v1/approvals/{pending['approval_id']}"
    assert bot.get(path, params={"wait": 0.1}).json()["status"] == "pending"
    assert bot.post("/v1/calls", json=resumed).json()["verdict"] == "REQUIRE_APPROVAL"
    gateway.guard.approvals.approve(pending["approval_id"], "dana")
    assert bot.get(path).json()["status"] == "approved"
    assert status(bot, "/v1/calls", resumed | {"params": {"customer": "c8"}}) == 403
    assert bot.post("/v1/calls", json=resumed).json()["trace_id"] == pending["trace_id"]
    assert status(bot, "/v1/calls", resumed) == 403


def test_what_a_client_abandons_is_closed_and_stays_counted(guard):
    with running_gateway(guard, trusted={"shop"}, call_seconds=1, trace_seconds=2) as gateway:
        shop, desk = gateway.client("shop"), gateway.state.desk
        agent = gateway.client(token=shop.post("/v1/runs", json={"user": "u1"}).json()["token"])
        calls = [agent.post("/v1/calls", json=REFUND).json()["id"] for _ in range(2)]
        wait_until(lambda: recorded(guard)[-1].kind == "end", "the trace to be closed")
        assert [event.kind for event in recorded(guard)[-3:]] == ["notice", "notice", "end"]
        assert len(desk.traces) == len(desk.calls) == 0
        assert status(shop, f"/v1/calls/{calls[0]}/result", {"result": 1}) == 404
        assert status(agent, "/v1/calls", UNLOCK) == 401
        again = shop.post("/v1/runs", json={"user": "u1"}).json()["trace_id"]
        assert status(shop, "/v1/calls", REFUND | {"trace_id": again}) == 403
    assert recorded(guard)[-1].kind == "end"  # stopping closes the rest


def test_one_agent_cannot_use_up_the_memory_or_the_rate_of_another(guard, monkeypatch):
    monkeypatch.setattr(holdings, "MAX_HELD_BYTES", 3.5 * limits.ENTRY_BYTES)
    with running_gateway(guard) as gateway:
        bot = gateway.client("bot")
        calls = [bot.post("/v1/calls", json=UNLOCK) for _ in range(4)]
        assert [each.status_code for each in calls] == [200, 200, 200, 429]
        assert [status(bot, "/v1/runs") for _ in range(4)] == [200, 200, 200, 429]
        assert status(gateway.client("other"), "/v1/calls", UNLOCK) == 200
        bot.post(f"/v1/calls/{calls[0].json()['id']}/result", json={"result": None})
        assert status(bot, "/v1/calls", UNLOCK) == 200
    with running_gateway(guard, rate=0.01) as gateway:
        bot = gateway.client("bot")
        assert status(bot, "/v1/runs") == 200
        refusal = bot.post("/v1/runs")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert status(gateway.client("other"), "/v1/runs") == 200


def test_bad_bodies_are_refused_by_cause_and_leave_a_notice(gateway):
    bot = gateway.client("bot")
    start = b'{"tool": "unlock", "params": '
    causes = {
        start + b'{"door": 1, "d\\u006for": 13}}': "'door' occurs twice",
        start + b'{"door": NaN}}': "NaN",
        start + b'{"door": 1e99999999999999999999}}': "out of range",
        start + b'{"door": "\\ud800"}}': "surrogate",
        start + b'{"door": "\xff"}}': "UTF-8",
        start + b'{"a":' * 64 + b"1" + b"}" * 65: "64 levels",
        b"[" * 200_000: "64 levels",
        start + b"[]}": "body.params",
        start + b"{}} x": "line 1 column 34",
        b"": "required",
        b" " * (limits.MAX_REQUEST_BYTES + 1): "8 MiB",
    }
    for body, cause in causes.items():
        answer = bot.post("/v1/calls", content=body, headers=JSON)
        assert answer.is_client_error and cause in answer.json()["message"], body[:80]
    assert bot.post("/v1/calls", content=iter([b" " * limits.MIB] * 9), headers=JSON).status_code == 413
    assert bot.post("/v1/calls", data=UNLOCK).status_code == 415
    reasons = [each["refused"] for each in undecided(gateway.guard)]
    assert "limited to 8 MiB" in reasons[-2] and "Content-Type" in reasons[-1]
    for body in (
        b"\xef\xbb\xbf" + start + b'{"door": 1}}\r\n',
        start + b'{"door": 1, "a":' + b"[" * 62 + b"]" * 62 + b"}}",
    ):
        assert bot.post("/v1/calls", content=body, headers=JSON).status_code == 200


def test_a_malformed_call_is_a_masked_violation_in_its_own_trace(gateway):
    shop = gateway.client("shop")
    trace_id = shop.post("/v1/runs", json={"user": "u1"}).json()["trace_id"]
    assert status(shop, "/v1/calls", {"tool": "refund", "args": {"card": CARD}, "trace_id": trace_id}) == 400
    assert status(shop, "/v1/runs", {"nonsense": 1}) == 400  # which is no call
    (refusal,) = undecided(gateway.guard)
    assert refusal["request"]["body"]["args"] == {"card": "[masked card]"}
    found = rows("SELECT policy_id, trace_id, user_id FROM violations")
    assert found == [("execproof.undecided_call", trace_id, "u1")]


def test_a_header_may_name_the_trace_and_an_error_is_judged_like_a_result(gateway):
    shop = gateway.client("shop")
    named = {"execproof-trace": shop.post("/v1/runs", json={"user": "u1"}).json()["trace_id"]}
    for error, expected in ("out of paper", 200), (f"{CARD} is declined", 403):
        call = shop.post("/v1/calls", json=REFUND, headers=named).json()
        assert call["trace_id"] == named["execproof-trace"]
        assert status(shop, f"/v1/calls/{call['id']}/result", {"error": error}) == expected


def test_numbers_are_judged_and_recorded_with_every_digit(gateway):
    shop = gateway.client("shop")
    trace = shop.post("/v1/runs", json={"user": "u1"}).json()
    agent = gateway.client(token=trace["token"])
    body = '{"tool": "refund", "params": {"amount": %s}}'
    amounts = "500.00000000000000001", "500.000"
    assert [agent.post("/v1/calls", content=body % n, headers=JSON).status_code for n in amounts] == [
        403,
        200,
    ]
    usage = {"kind": "usage", "input_tokens": 7, "cost": 0.1}
    assert status(agent, f"/v1/runs/{trace['trace_id']}/events", usage) == 200
    assert status(agent, f"/v1/runs/{trace['trace_id']}/events", usage | {"input_tokens": -1}) == 400
    events = recorded(gateway.guard)
    assert b"500.00000000000000001" in events[1].content
    assert events[-1].value() == {"model": "", "input_tokens": 7, "output_tokens": 0, "cost": 0.1}


def test_the_openapi_document_describes_what_is_served(gateway):
    bot = gateway.client("bot")
    document = bot.get("/openapi.json").json()
    assert document == json.loads(command("gateway", "openapi").stdout)
    assert document["security"] and len(document["paths"]) == 6
    schemas = document["components"]["schemas"]
    assert bot.post("/v1/calls", json=UNLOCK).json().keys() == schemas["AllowedCall"]["properties"].keys()
    assert bot.post("/v1/calls", json=CLOSE).json().keys() == schemas["Refused"]["properties"].keys()


def test_the_command_serves_tls_and_closes_its_traces_on_sigterm(guard, tmp_path):
    authority = CertificateAuthority(tmp_path / "ca")
    certificate, key = authority.issue("gateway")
    options = ["--policies", POLICIES, "--port", 0, "--tls-cert", certificate, "--tls-key", key]
    server = Process([EXECPROOF, "gateway", *options], tmp_path / "log").start()
    try:
        url = server.wait_until(lambda: re.search(r"https://127.0.0.1:\d+", server.output()), "its address")[
            0
        ]
        headers = {"authorization": f"Bearer {Tokens(guard.settings.home).create('bot', ['agent'])}"}
        trust = ssl.create_default_context(cafile=authority.certificate)
        assert httpx.post(
            f"{url}/v1/calls", json=UNLOCK, headers=headers, verify=trust, timeout=60
        ).is_success
    finally:
        code = server.terminate()
    assert code == 0 and "Traceback" not in server.output()
    assert [event.kind for event in recorded(guard)] == ["start", "action", "notice", "end"]


def test_the_command_names_what_is_wrong_with_its_options(home):
    assert "--record-only" in command("gateway", code=2).stderr
    assert "NAME=URL" in command("gateway", "--record-only", "--mcp", "shop", code=2).stderr
    assert (
        "no-such-server" in command("gateway", "mcp", "--record-only", "--", "no-such-server", code=2).stderr
    )
