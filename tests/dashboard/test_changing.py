import codecs

import pytest
from dashboard_site import POLICIES, site_in

from execproof import ApprovalPending
from execproof.audit.dashboard import editor, policy_files
from execproof.schemas.tokens import Tokens

STRICTER = POLICIES.replace("<= 500", "<= 100")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("changing")) as site:
        site.call("refund", amount=300)
        site.store_all()
        yield site


@pytest.fixture
def site(running):
    running.file.write_text(POLICIES)
    return running


def save(site, text, version=None, name="shop.yaml"):
    version = version or site.get("/policies/shop.yaml")["version"]
    body = {"text": text, "version": version, "comment": "Too generous"}
    return site.client("editor").put(f"/api/policies/{name}", json=body)


def draft(site, action, **body):
    return site.client("viewer").post(f"/api/drafts/{action}", json=body)


def test_an_answer_goes_under_the_tokens_name_and_counts_once(site):
    close_account = site.guard.tool(lambda account: "closed", name="close_account", wait=False)
    with site.guard.trace("owner"), pytest.raises(ApprovalPending) as pending:
        close_account(10**30)
    path = f"/api/approvals/{pending.value.approval_id}"
    (waiting,) = site.get("/approvals")["waiting"]
    assert str(10**30) in waiting["params"] and "fingerprint" not in waiting
    site.tokens["caller"] = Tokens(site.settings.home).create("Owner", ["approver"])
    assert "someone else" in site.client("caller").post(path, json={"decision": "approve"}).json()["error"]
    assert site.client("approver").post(path, json={"decision": "reject", "approver": "x"}).status_code == 400
    site.client("approver").post(path, json={"decision": "reject", "comment": "Open orders"})
    assert site.client("approver").post(path, json={"decision": "approve"}).status_code == 409
    (settled,) = site.get("/approvals")["settled"]
    assert (settled["status"], settled["approver"], settled["note"]) == (
        "rejected",
        "approver-desk",
        "Open orders",
    )


def test_a_draft_is_checked_and_compared(site):
    good = draft(site, "check", text=STRICTER, base=POLICIES).json()
    assert good["valid"] and "+      - action.params.amount <= 100  # in euros" in good["diff"]
    bad = draft(site, "check", text=POLICIES.replace("<= 500", "<=")).json()
    assert (bad["valid"], bad["remarks"][0]["line"]) == (False, 13)
    assert not draft(site, "check", text="").json()["valid"]


@pytest.mark.parametrize("action", ["check", "rule", "backtest"])
def test_half_a_character_is_refused(site, action):
    headers = {"Content-Type": "application/json"}
    response = site.client("viewer").post(
        f"/api/drafts/{action}", content=b'{"text":"\\ud800"}', headers=headers
    )
    assert response.status_code == 400


def test_a_backtest_reports_what_would_change_and_has_a_time_limit(site, monkeypatch):
    assert draft(site, "backtest", text=STRICTER).json()["newly_blocked"] == 1
    assert draft(site, "backtest", text=POLICIES).json()["newly_blocked"] == 0
    assert draft(site, "backtest", text=STRICTER, until="2001-01-01").json()["actions"] == 0
    assert draft(site, "backtest", text=STRICTER, agent="another").json()["actions"] == 0
    monkeypatch.setattr(editor, "BACKTEST_SECONDS", 0)
    assert "shorter period" in draft(site, "backtest", text=STRICTER).json()["error"]


def test_a_save_is_recorded_and_keeps_the_files_form(site):
    site.file.write_bytes(codecs.BOM_UTF8 + POLICIES.replace("\n", "\r\n").encode())
    site.file.chmod(0o644)
    version = save(site, STRICTER).json()["version"]
    assert site.file.read_bytes() == codecs.BOM_UTF8 + STRICTER.replace("\n", "\r\n").encode()
    assert site.file.stat().st_mode & 0o777 == 0o644
    assert site.get("/policies/shop.yaml")["version"] == version
    latest = site.get("/policies/shop.yaml/history")["saves"][0]
    assert (latest["by"], latest["comment"], latest["after"]) == ("editor-desk", "Too generous", version)
    with site.access.use() as store:
        assert [store.policy_text(latest[when]) for when in ("before", "after")] == [POLICIES, STRICTER]


def test_a_newer_version_an_invalid_draft_and_another_file_are_refused(site):
    opened, saves = site.get("/policies/shop.yaml")["version"], site.get("/policies/shop.yaml/history")
    site.file.write_text(newer := POLICIES + "# edited meanwhile\n")
    assert save(site, STRICTER, opened).status_code == 409
    assert "shop.yaml:" in save(site, "policies: [").json()["error"]
    for name in ("other.yaml", "..%2Fhome%2Ftokens.json"):
        assert save(site, STRICTER, name=name).status_code == 404
    assert site.file.read_text() == newer and site.get("/policies/shop.yaml/history") == saves


def test_a_save_that_cannot_be_written_says_so_in_the_log(site, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(policy_files, "write_whole", full)
    assert save(site, STRICTER).status_code == 503
    assert site.file.read_text() == POLICIES
    assert not site.get("/policies/shop.yaml/history")["saves"][0]["saved"]
