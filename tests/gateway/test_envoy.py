import httpx
import pytest
from conformance.driver import recorded, steps, undecided
from services.gateway import running_envoy, running_gateway
from services.loopback import answering

from execproof import Guard
from execproof.gateway import desk
from execproof.policies.sets import PolicySet

POLICIES = """
policies:
  - {policy_id: carrier, effect: ALLOW, target: "host(action.params.url) == 'track.example.com'"}
  - {policy_id: no_admin, effect: DENY, target: "action.params.path.startsWith('/admin')"}
  - policy_id: small
    effect: DENY
    target: action.name == 'http_post'
    conditions: [action.params.body.amount <= 500]
"""
CARRIER = "track.example.com"


@pytest.fixture
def guard(home):
    return Guard(PolicySet.parse(POLICIES), "gateway")


def checker(gateway):
    """Sends checks as Envoy does."""
    client = gateway.client(token="the-request's-own")
    ours = {"execproof-token": gateway.token("bot"), "host": CARRIER}

    def check(method, target, headers=None, mode="http", **options):
        raw = {"target": f"/v1/envoy/{mode}{target}".encode()}
        return client.request(method, "/", headers=ours | (headers or {}), extensions=raw, **options)

    return check


def test_a_request_becomes_a_call(guard):
    with running_gateway(guard) as gateway:
        check = checker(gateway)
        assert check("GET", "/a%20b?id=1&id=2&e=").status_code == 200
        assert (
            check("GET", "/%61dmin").status_code
            == check("GET", "/", {"host": "example.com"}).status_code
            == 403
        )
        assert (
            check("POST", "/", content='{"amount": 1}', headers={"content-type": "text/plain"}).status_code
            == 403
        )
        assert (
            check("PUT", "/", data={"a": "1"}).status_code
            == check("PUT", "/", content=b"x").status_code
            == 200
        )
    actions = steps(recorded(guard), "action")
    url, query = f"http://{CARRIER}/a%20b?id=1&id=2&e=", {"id": ["1", "2"], "e": [""]}
    params = {"url": url, "host": CARRIER, "path": "/a b", "query": query, "body": None}
    assert actions[0] == ("action", "http_get", "ok", params)
    assert [step[3]["body"] for step in actions[-2:]] == [{"a": ["1"]}, "x"]


def test_a_request_that_servers_read_in_different_ways_is_refused(guard):
    with running_gateway(guard) as gateway:
        check = checker(gateway)
        for path in (
            "/x/../admin",
            "//admin",
            "/x/%2e%2e/admin",
            "/x%2Fy",
            "/%2561dmin",
            "/;/admin",
            "/%5c",
            "/%ff",
        ):
            assert check("GET", path).status_code == 400, path
        for headers in [
            {"host": f"example.com@{CARRIER}"},
            {"content-encoding": "gzip"},
            {"x-http-method-override": "POST"},
            {"x-envoy-auth-partial-body": "true"},
            {"content-type": "application/json; charset=utf-7"},
            {"content-type": "application/json; charset= utf-16"},
        ]:
            assert check("PUT", "/", headers, content="{}").is_client_error, headers
        assert check("POST", "/a?amount=900", mode="tools", json={"amount": 1}).status_code == 400
        assert len(undecided(guard)) == 15
        assert check("PUT", "/", {"content-type": "application/json; charset=UTF-8"}, content="{}").is_success


def test_naming_no_trace_does_not_escape_a_limit_for_each_trace(home, monkeypatch):
    rule = "  - {policy_id: two, effect: DENY, conditions: [context.calls < 2]}\n"
    guard = Guard(PolicySet.parse(f"{POLICIES}{rule}counters: [{{name: calls, add: 1, window: trace}}]"))
    monkeypatch.setattr(desk, "SEAL_SECONDS", 0)
    with running_gateway(guard) as gateway:
        check = checker(gateway)
        assert [check("GET", "/").status_code for _ in range(3)] == [200, 200, 403]
        assert [event.kind for event in recorded(guard)].count("end") == 2  # so a busy trace is sealed
        assert check("GET", "/", {"execproof-token": gateway.token("other")}).status_code == 200


def test_a_call_whose_result_must_be_judged_does_not_pass(home):
    rule = "  - {policy_id: r, stage: result, effect: DENY, target: \"action.name == 'http_get'\"}\n"
    with running_gateway(Guard(PolicySet.parse(POLICIES + rule))) as gateway:
        check = checker(gateway)
        assert "--envoy-skips-results" in check("GET", "/").json()["message"]
        assert check("PUT", "/").status_code == 200


@pytest.mark.peers
def test_real_envoy_passes_only_what_is_allowed_and_fails_closed(guard, tmp_path):
    received = []
    with answering(lambda body: (received.append(body), (200, b"paid"))[1]) as server:
        running = running_gateway(guard)
        gateway = running.__enter__()
        with (
            running_envoy(tmp_path, gateway.url, server, gateway.token("bot")) as proxy,
            httpx.Client(proxy=proxy, base_url=f"http://{CARRIER}", timeout=60) as agent,
        ):
            try:
                assert agent.post("/pay", json={"amount": 5}, headers={"execproof-token": "x"}).text == "paid"
                assert agent.post("/pay", json={"amount": 900}).json()["policy_ids"] == ["small"]
                assert agent.post("/admin", json={"amount": 5}).status_code == 403
                assert (
                    agent.post("/", json={"amount": 5}, headers={"x-http-method": "PUT"}).status_code == 400
                )
                assert agent.post("/", json={"amount": 5, "pad": "x" * (2 << 20)}).text == "paid"
            finally:
                running.__exit__(None, None, None)
            assert agent.post("/pay", json={"amount": 5}).status_code == 403
    assert len(received) == 2
    assert {event.agent for event in recorded(guard)} == {"bot"}
