import csv
import io
from datetime import UTC, datetime, timedelta

import pytest
from dashboard_site import FORMULA, SQL, site_in

from execproof.anchoring.bundle import verify_bundle
from execproof.anchoring.merkle import check_inclusion, leaf_hash
from execproof.anchoring.trust import Trust
from execproof.audit.dashboard import search, traces, violations

LONG_NUMBER = 12345678901234567890123


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("reading")) as site:
        site.ids = {
            "allowed": site.call("refund", "Refunds, please", amount=20, order=LONG_NUMBER),
            "denied": site.call("refund", "A broken vase, Größe M", "u2", "s2", amount=900),
            "odd": site.call("refund", SQL, FORMULA, SQL, "+agent", amount=901, note=SQL),
            "escaped": site.call("note", "订单W123已损坏", "u3", body="first\nsecond “third”"),
        }
        for number in range(8):
            site.ids[number] = site.call("track", f"Where is parcel {number}?", "u4")
            site.store_all()  # a part of its own, so that slices have somewhere to end
        yield site


def found(site, **query):
    names = {trace_id: name for name, trace_id in site.ids.items()}
    listed, cursor = [], ""
    while cursor is not None:
        page = site.get("/traces", **query, cursor=cursor)
        listed += [names[trace["trace_id"]] for trace in page["traces"]]
        cursor = page["next"]
    return listed


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"user": "u2"}, ["denied"]),
        ({"user": "U2"}, []),
        ({"session": "s2"}, ["denied"]),
        ({"agent": "+agent"}, ["odd"]),
        ({"tool": "refund"}, ["odd", "denied", "allowed"]),
        ({"tool": "refund", "verdict": "ALLOW"}, ["allowed"]),
        ({"tool": "track", "verdict": "DENY"}, []),
        ({"violations": True}, ["odd", "denied"]),
        ({"text": "BROKEN vase"}, ["denied"]),
        ({"text": "vase broken"}, []),
        ({"text": "grÖße"}, ["denied"]),
        ({"text": "broken", "verdict": "DENY"}, ["denied"]),  # the text and the call are different steps
        ({"text": "broken", "verdict": "ALERT"}, []),
        ({"text": "refund"}, []),
        ({"text": "refund", "inside_words": True}, ["allowed"]),
        ({"text": "w123"}, ["escaped"]),
        ({"text": "损坏"}, ["escaped"]),
        ({"text": "second"}, ["escaped"]),
        ({"text": "third"}, ["escaped"]),
        ({"text": "first\nsecond"}, ["escaped"]),
        ({"text": SQL}, ["odd"]),
        ({"session": SQL}, ["odd"]),
        ({"user": "' OR '1'='1"}, []),
        ({"text": "%"}, ["odd"]),
        ({"until": "2001-01-01"}, []),
        ({"since": "9999-01-01"}, []),
    ],
)
def test_search(site, query, expected):
    assert found(site, **query) == expected


def test_pages_and_spent_budgets_skip_and_repeat_nothing(site, monkeypatch):
    everything = list(reversed(site.ids))
    assert found(site) == found(site, limit=5) == everything
    with site.access.use() as store:
        starts = [
            row[0]
            for row in store.select("SELECT toUnixTimestamp64Micro(started) FROM traces ORDER BY 1 DESC")
        ]
    monkeypatch.setattr(search, "FIRST_SLICE", 1)
    monkeypatch.setattr(search, "LARGEST_SLICE", 1)
    monkeypatch.setattr(search, "BUDGET_SECONDS", 0)
    assert found(site, limit=2) == everything
    monkeypatch.setattr(search, "_marks", lambda *_: iter([(start, 1) for start in starts]))
    assert site.get("/traces", user="u2")["searched_to"]
    assert found(site) == everything


def test_a_time_range_includes_its_start_and_not_its_end(site):
    started = [site.get(f"/traces/{site.ids[name]}")["started"] for name in ("denied", "escaped")]
    assert found(site, since=started[0], until=started[1]) == ["odd", "denied"]


def test_a_result_shows_where_it_matched(site):
    (trace,) = site.get("/traces", text="900")["traces"]
    expected = {
        "step": 2,
        "excerpt": '{"amount":900}',
        "calls": 1,
        "blocked": 1,
        "violations": 1,
        "tools": ["refund"],
    }
    assert {name: trace[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/traces?usr=u1", 400, "usr"),
        ("/traces?since=yesterday", 400, "since: expected a date"),
        ("/traces?cursor=1;", 400, "cursor"),
        ("/traces?limit=0", 400, "limit"),
        ("/traces/abcdef123", 404, "no trace"),
        ("/traces/x'/verification", 404, "not a trace id"),
    ],
)
def test_refusals_name_their_cause(site, path, status, cause):
    response = site.client("viewer").get(f"/api{path}")
    assert response.status_code == status and cause in response.json()["error"]


def test_the_overview_adds_up(site):
    for query in ({}, {"since": (datetime.now(UTC) - timedelta(days=1)).isoformat()}):
        overview = site.get("/overview", **query)
        assert overview["totals"] == {"traces": 12, "calls": 12, "blocked": 2, "violations": 2}
        assert [sum(bucket.get(key, 0) for bucket in overview["series"]) for key in ("ALLOW", "DENY")] == [
            10,
            2,
        ]
    assert overview["policies"] == [{"name": "refund_limit", "count": 2, "blocked": 2}]
    assert [tool["name"] for tool in overview["tools"]] == ["track", "refund", "note"]
    assert site.get("/overview", until="2001-01-01")["totals"]["calls"] == 0
    assert len(site.get("/overview", since="1970-01-01", until="9999-01-01")["series"]) <= 91


def test_a_trace_comes_in_pages(site, monkeypatch):
    monkeypatch.setattr(traces, "STEPS_A_PAGE", 3)
    first = site.get(f"/traces/{site.ids['allowed'][:8]}")
    second = site.get(f"/traces/{site.ids['allowed']}", start=first["next"])
    steps = first["steps"] + second["steps"]
    assert [step["kind"] for step in steps] == ["start", "instruction", "action", "observation", "end"]
    assert steps[2]["call"] == steps[3]["call"] != "" and second["next"] is None


def test_a_step_shows_the_condition_and_the_values_behind_its_verdict(site):
    step = site.get(f"/traces/{site.ids['denied']}/steps/2")
    (policy,) = [policy for policy in step["policies"] if policy["status"] == "fired"]
    assert (step["verdict"], policy["policy_id"]) == ("DENY", "refund_limit")
    assert policy["evaluations"][-1] == {
        "role": "condition",
        "source": "action.params.amount <= 500",
        "outcome": "false",
        "values": {"action.params.amount": "900"},
    }
    assert str(LONG_NUMBER) in site.get(f"/traces/{site.ids['allowed']}/steps/2")["content"]["text"]


def test_violations_filter_and_page(site):
    first = site.get("/violations", limit=1)
    second = site.get("/violations", limit=1, cursor=first["next"])
    assert [page["violations"][0]["trace_id"] for page in (first, second)] == [
        site.ids["odd"],
        site.ids["denied"],
    ]
    assert second["next"] is None
    assert second["violations"][0]["content"] == '{"amount":900}'
    assert '"session":"s2"' in second["violations"][0]["context"]
    assert len(site.get("/violations", session=SQL, policy="refund_limit", blocked=True)["violations"]) == 1
    assert site.get("/violations", blocked=False)["violations"] == []


def test_the_csv_holds_every_row_and_no_formula(site, monkeypatch):
    monkeypatch.setattr(violations, "CSV_PAGE", 1)
    text = site.client("viewer").get("/api/violations.csv").content.decode("utf-8-sig")
    odd, denied = csv.DictReader(io.StringIO(text))
    assert (odd["user_id"], odd["agent"], odd["session"]) == ("'" + FORMULA, "'+agent", SQL)
    assert (denied["user_id"], denied["trace_id"]) == ("u2", site.ids["denied"])


def test_suggestions_come_from_recorded_calls(site):
    assert site.get("/names")["tools"] == ["note", "refund", "track"]
    fields = {field["field"]: field for field in site.get("/fields", tool="refund")["fields"]}
    amount = fields["action.params.amount"]
    assert (amount["type"], set(amount["values"])) == ("number", {"20", "900", "901"})
    assert "context.user.id" in fields and "action.params.body" not in fields


def test_the_downloads_verify(site):
    viewer, path = site.client("viewer"), f"/api/traces/{site.ids['denied']}"
    trust = Trust.of_home(site.settings)
    assert viewer.get("/api/trust").content == trust.encode()
    assert verify_bundle(viewer.get(f"{path}/proof").text, trust).traces[0].trace_id == site.ids["denied"]
    report = viewer.get(f"{path}/report")
    assert "refund_limit" in report.text and report.headers["content-disposition"].startswith("attachment")


def test_the_verified_mark_is_earned_on_each_request(site):
    path = f"/traces/{site.ids[0]}"
    checked = site.get(f"{path}/verification", step=1)
    step, seal = checked["step"], checked["seal"]
    assert checked["status"] == "verified" and step["hash"] == site.get(f"{path}/steps/1")["hash"]
    proof = [bytes.fromhex(node) for node in step["proof"]]
    check_inclusion(
        leaf_hash(bytes.fromhex(step["hash"])), 1, seal["size"], proof, bytes.fromhex(seal["root"])
    )
    with site.access.use() as store:
        store.command(
            "ALTER TABLE event_rows UPDATE content = 'Where is my money?'"
            f" WHERE trace_id = '{site.ids[0]}' AND seq = 1 SETTINGS mutations_sync = 2"
        )
    tampered = site.get(f"{path}/verification", step=1)
    assert tampered["status"] == "failed" and "event 1" in tampered["error"] and "step" not in tampered
    assert site.client("viewer").get(f"/api{path}/report").status_code == 409
