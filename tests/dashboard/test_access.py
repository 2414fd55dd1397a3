import re
import time
from pathlib import Path

import pytest
from dashboard_site import POLICIES, URL, site_in
from fastapi.openapi.utils import get_openapi

from execproof.audit.dashboard import sessions
from execproof.audit.dashboard.signin import STATIC
from execproof.schemas.tokens import Tokens

CHANGE_NOTHING = {"/signin", "/api/session", "/api/drafts/check", "/api/drafts/rule", "/api/drafts/backtest"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("access")) as started:
        yield started


def routes(site):
    paths = get_openapi(title="routes", version="1", routes=site.app.routes)["paths"]
    found = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert len(found) > 25
    return found


def signed_in(site, secret):
    browser = site.client()
    assert browser.post("/signin", data={"token": secret}).status_code == 303
    return browser, {"X-CSRF-Token": browser.get("/api/session").json()["csrf"]}


@pytest.mark.parametrize("role", [None, "agent"])
def test_every_route_but_health_and_signin_refuses(site, role):
    for method, path in [*routes(site), ("GET", "/static/js/main.js"), ("GET", "/docs"), ("GET", "/health/")]:
        if path not in ("/health", "/signin"):
            assert site.client(role).request(method, re.sub("{.*?}", "1", path)).status_code == 401, path
    assert site.client(role).get("/health").json() == {"status": "ok"}
    assert site.client(role).get("/signin").status_code == 200
    assert site.client().post("/signin", data={"token": site.tokens["agent"]}).status_code == 401


def test_a_viewer_can_change_nothing(site):
    changing = [
        (m, path) for m, path in routes(site) if m not in ("GET", "HEAD") and path not in CHANGE_NOTHING
    ]
    assert len(changing) == 2
    for method, path in changing:
        assert site.client("viewer").request(method, re.sub("{.*?}", "1", path), json={}).status_code == 403
    assert site.client("approver").put("/api/policies/shop.yaml", json={}).status_code == 403
    assert site.client("editor").post("/api/approvals/1", json={}).status_code == 403


def test_the_manual_lists_every_api_route(site):
    manual = (Path(__file__).parents[2] / "docs" / "dashboard.md").read_text()
    listed = set(re.findall(r"^\| `(GET|POST|PUT|DELETE) (/api/\S+)`", manual, re.MULTILINE))
    assert listed == {(method, path) for method, path in routes(site) if path.startswith("/api/")}


def test_the_link_signs_in_and_a_named_token_in_a_url_does_not(site):
    browser = site.client()
    for secret in (site.sessions.link_secret + "0", site.tokens["editor"]):
        assert browser.get("/signin", params={"token": secret}).status_code == 401
    response = browser.get("/signin", params={"token": site.sessions.link_secret})
    assert (response.status_code, response.headers["location"]) == (303, "/")
    assert {"httponly", "samesite=lax"} <= set(response.headers["set-cookie"].lower().split("; "))
    assert browser.get("/api/session").json()["roles"] == ["viewer", "approver", "editor"]


@pytest.mark.parametrize(
    "then", ["//example.com", "/\\example.com", "https://example.com", "/\t/example.com"]
)
def test_signing_in_leads_back_to_the_page_and_never_elsewhere(site, then):
    def landing(then):
        return (
            site.client()
            .post("/signin", data={"token": site.tokens["viewer"], "then": then})
            .headers["location"]
        )

    assert landing(then) == "/"
    assert landing("/traces/abc123?step=4") == "/traces/abc123?step=4"
    assert 'value="/traces?text=&#34;&gt;"' in site.client().get('/traces?text=">').text.replace(
        "%22%3E", "&#34;&gt;"
    )


def test_a_session_ends_with_signing_out_revocation_or_time(site, monkeypatch):
    secret = Tokens(site.settings.home).create("leaver", ["viewer"])
    (first, csrf), (second, _) = signed_in(site, secret), signed_in(site, secret)
    cookies = dict(first.cookies)
    first.delete("/api/session", headers=csrf)
    first.cookies.update(cookies)
    assert (first.get("/api/session").status_code, second.get("/api/session").status_code) == (401, 200)
    with monkeypatch.context() as patch:
        later = time.time() + sessions.SESSION_SECONDS
        patch.setattr(sessions.time, "time", lambda: later)
        assert (
            site.sessions.resume(cookies.popitem()[1])
            is site.sessions.resume(*second.cookies.values())
            is None
        )
    Tokens(site.settings.home).revoke("leaver")
    assert second.get("/api/session").status_code == 401


def test_a_browser_must_send_its_csrf_token_from_this_site(site):
    browser, csrf = signed_in(site, site.tokens["editor"])

    def status(headers):
        return browser.post("/api/drafts/check", json={"text": POLICIES}, headers=headers).status_code

    assert status(csrf | {"Origin": URL}) == 200
    assert status({}) == status(signed_in(site, site.tokens["editor"])[1]) == 403
    for origin in ("http://127.0.0.1:8401", "https://example.com", "null"):
        assert status(csrf | {"Origin": origin}) == 403
        assert (
            browser.post(
                "/signin", data={"token": site.tokens["viewer"]}, headers={"Origin": origin}
            ).status_code
            == 403
        )


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9", 200),
        ("[::1]:8400", 200),
        ("example.com", 400),
        ("localhost.example.com", 400),
        ("[", 400),
    ],
)
def test_only_known_host_names_are_served(site, host, status):
    assert site.client("viewer").get("/api/session", headers={"Host": host}).status_code == status


def test_large_and_unmeasured_bodies_are_refused(site):
    assert site.client().post("/signin", content=b"x" * 20_000).status_code == 413
    assert site.client().post("/signin", content=iter([b"x"])).status_code == 411
    assert site.client("viewer").post("/api/drafts/check", content=bytes(10 << 20)).status_code == 413


def test_pages_load_only_their_own_files_and_write_no_markup(site):
    for role in (None, "viewer"):
        policy = site.client(role).get("/").headers["content-security-policy"]
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )
    assert site.client("viewer").get("/static/%2e%2e/server.py").status_code == 404
    for file in STATIC.rglob("*.*"):
        assert not re.search(
            r"innerHTML|outerHTML|insertAdjacentHTML|//(?!www\.w3\.org)\w+\.", file.read_text()
        ), file
