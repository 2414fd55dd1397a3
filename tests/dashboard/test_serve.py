import json
import socket
import ssl
import time

import httpx
import pytest
from dashboard_site import serving, shop_in, site_in
from services.certificates import CertificateAuthority

from execproof.audit.dashboard.sessions import Sessions
from execproof.schemas.tokens import Tokens


def eventually(read, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := read()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def test_it_follows_agents_over_https_while_other_commands_work(home, tmp_path, cli):
    shop, authority = shop_in(tmp_path), CertificateAuthority(tmp_path / "ca")
    certificate, key = authority.issue("dashboard", ["subjectAltName=IP:127.0.0.1"])
    trusting = ssl.create_default_context(cafile=authority.certificate)
    trusting.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with serving(home, "--tls-cert", certificate, "--tls-key", key) as link:
        assert link.startswith("https://127.0.0.1:")
        browser = httpx.Client(base_url=link.partition("/signin")[0], verify=trusting, timeout=60)
        assert "Secure" in browser.get(link).headers["set-cookie"]
        trace_id = shop.call("refund", amount=900)
        eventually(lambda: browser.get("/api/violations").json()["violations"])
        queried = cli("query", "SELECT trace_id FROM violations", "--format", "json")
        assert json.loads(queried.stdout) == [{"trace_id": trace_id}]
        assert browser.get(f"/api/traces/{trace_id}/verification").json()["status"] == "verified"


def test_without_a_link_only_named_tokens_enter(tmp_path):
    closed, secret = Sessions(tmp_path, with_link=False), Tokens(tmp_path).create("desk", ["viewer"])
    assert [closed.open(guess) for guess in ("", "None")] == [None, None]
    assert closed.open(secret) and not closed.is_link(secret)


def test_bad_options_are_named(home, cli):
    assert "missing.yaml" in cli("serve", "--policies", "missing.yaml", code=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli("serve", "--port", taken.getsockname()[1], code=2).stderr


@pytest.mark.kafka
def test_it_works_in_a_cluster(cluster, start_worker, tmp_path):
    start_worker()
    with site_in(tmp_path, cluster) as site:
        trace_id = site.call("refund", "A 'broken' vase\\", amount=900)
        site.guard.flush()
        (trace,) = eventually(lambda: site.get("/traces", text="'broken' vase\\", verdict="DENY")["traces"])
        path = f"/traces/{trace['trace_id']}"
        eventually(lambda: site.client("viewer").get(f"/api{path}/verification").json().get("seal"))
        assert site.get(f"{path}/steps/2")["violations"][0]["policy_id"] == "refund_limit"
        assert site.get("/violations")["violations"][0]["trace_id"] == trace_id
        assert site.get("/overview")["totals"]["blocked"] == 1
        assert site.get("/fields", tool="refund")["fields"][0]["values"] == ["900"]
        opened = site.get("/policies/shop.yaml")
        saved = {"text": opened["text"] + "# more\n", "version": opened["version"]}
        assert site.client("editor").put("/api/policies/shop.yaml", json=saved).status_code == 200
        assert eventually(lambda: site.get("/policies/shop.yaml/history")["saves"])[0]["by"] == "editor-desk"
