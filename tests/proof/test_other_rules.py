"""Writers, workers and verifiers whose rules of evaluation differ. The other versions are simulated."""

import json
from contextlib import contextmanager, suppress
from importlib.metadata import version

import pytest
from shop_site import new_chain, run

from execproof import Denied, Guard
from execproof.policies import semantics
from execproof.policies.functions import sql
from execproof.policies.functions.hosts import host
from execproof.policies.functions.pii import pii
from execproof.policies.sets import PolicySet
from execproof.schemas.errors import EvidenceError, InputError, Unavailable
from execproof.schemas.events import policy_digest
from execproof.streams import auditor

POLICIES = """\
policy_set: data
policies:
  - {policy_id: tools, effect: ALLOW}
  - {policy_id: rows, effect: DENY, conditions: [action.params.rows <= 10]}
  - {policy_id: orders, effect: DENY, conditions: ["tables(action.params.sql) == ['orders']"]}
  - {policy_id: noted, effect: ALERT, mode: audit, conditions: ["size(tables(action.params.note)) == 1"]}
"""
PLAIN, DOUBTFUL = "SELECT * FROM orders", "SELECT * FROM orders, salaries"


@contextmanager
def older_sqlglot():
    """It overlooks every table but the first."""
    installed, tables = semantics.installed, sql.tables
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(semantics, "installed", lambda name: "1.0" if name == "sqlglot" else installed(name))
        patch.setattr(sql, "tables", lambda text: tables(text)[:1])
        auditor._compile.cache_clear()
        yield
    auditor._compile.cache_clear()


@pytest.fixture
def shop(lasting_site):
    (lasting_site.folder / "data.yaml").write_text(POLICIES)
    lasting_site.store.add_policies({policy_digest(POLICIES): POLICIES})
    return lasting_site


def ask(site, statement=PLAIN, note=PLAIN):
    guard = Guard(policies=site.folder / "data.yaml")
    with guard.trace() as trace, suppress(Denied):
        guard.tool(lambda sql, note, rows: "", name="ask")(statement, note, 1)
    guard.flush()
    return trace.id


def claim(site, rules, statement=PLAIN, rows=1, policies=POLICIES):
    """A correctly signed trace whose event 1 says that those rules allowed the call."""
    chain, detail = new_chain(), {"id": 1, "policy": {"set": policy_digest(policies), "rules": rules}}
    action = ("action", {"sql": statement, "note": PLAIN, "rows": rows}, "ask", "ALLOW", detail)
    site.ingest(site.write(chain, ("start", {}), action, ("end", "")))
    return chain.trace_id.hex()


def reported(site, trace_id):
    return [
        row[0] for row in site.store.select(f"FROM violations SELECT policy_id WHERE trace_id = '{trace_id}'")
    ]


def test_what_an_older_library_let_pass_verifies_and_is_named(shop):
    with older_sqlglot():
        traces = [ask(shop, DOUBTFUL), ask(shop, note=DOUBTFUL)]
        shop.access.catch_up()
        assert shop.verify().disputes == 0
    shop.access._driver = None
    for trace_id, outcome, said in zip(
        traces, ("not recomputable", "recomputed"), ("the policies give DENY", "breaks noted"), strict=True
    ):
        verified = shop.check(shop.export(trace_id))
        assert verified.traces[0].events[1].outcome == outcome
        assert all(words in verified.disputes[0].problem for words in ("sqlglot=1.0", said))
        assert "would decide otherwise" in run("report", trace_id)
    assert all(words in run("verify") for words in ("DISPUTED", *traces))


def test_a_worker_with_other_rules_disputes_and_the_writers_own_rules_settle_it(shop):
    with older_sqlglot():
        trace_id = ask(shop, DOUBTFUL)
    shop.access.catch_up()
    assert reported(shop, trace_id) == ["execproof.verdict_disputed"]
    bundle = shop.export(trace_id)
    for copy in (bundle, shop.export(trace_id, only={0})):
        with pytest.raises(Unavailable, match=r"event 1: decided under rules 1 sqlglot=1\.0"):
            shop.check(copy)
    with older_sqlglot():
        assert shop.check(bundle).traces[0].events[1].outcome == "recomputed"
    with pytest.raises(Unavailable, match=f"{trace_id}, event 1: decided under rules"):
        shop.verify()
    assert not shop.verify(excuse=shop.store.log_size()).forged


@pytest.mark.parametrize(
    ("rules", "statement", "rows"),
    [
        ("1 sqlglot=1.0", PLAIN, 99),  # the limit on rows owes nothing to that library
        ("1 sqlglot=1.0", DOUBTFUL, 99),
        ("1 phonenumbers=1.0", DOUBTFUL, 1),
        (f"1 sqlglot={version('sqlglot')}", DOUBTFUL, 1),
        ("1", DOUBTFUL, 1),
        ("0", DOUBTFUL, 1),
        ("2\nVerified", DOUBTFUL, 1),
    ],
)
def test_a_claim_of_other_rules_excuses_only_what_they_could_change(shop, rules, statement, rows):
    trace_id = claim(shop, rules, statement, rows)
    assert "execproof.verdict_mismatch" in reported(shop, trace_id)
    with pytest.raises(EvidenceError, match="event 1: its verdict is forged"):
        shop.check(shop.export(trace_id))


def test_evidence_of_these_rules_verifies_under_the_next(shop, monkeypatch):
    trace_id = ask(shop)
    shop.access.catch_up()
    bundle = shop.export(trace_id)
    assert json.loads(json.loads(bundle)["entries"][0]["statement"])["rules"] == semantics.own_rules()
    monkeypatch.setattr(sql, "tables", lambda text: [])
    with pytest.raises(EvidenceError, match="forged"):
        shop.check(bundle)
    monkeypatch.setattr(semantics, "RULES", semantics.RULES + 1)
    assert shop.check(bundle).traces[0].events[1].outcome == "not recomputable"
    monkeypatch.setattr(PolicySet, "parse", lambda text: (_ for _ in ()).throw(InputError("no longer")))
    with pytest.raises(Unavailable, match="does not load here"):
        shop.check(bundle)


def test_what_the_pii_of_rules_1_let_pass_verifies_and_is_named(lasting_site):
    text = POLICIES.replace("tables(action.params.sql) == ['orders']", "pii(action.params.sql) == []")
    lasting_site.store.add_policies({policy_digest(text): text})
    table = "user,password\nann,swordfish"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(semantics, "RULES", 1)
        patch.setattr("execproof.policies.functions.pii.kinds_in", lambda value: set())
        older = claim(lasting_site, "1", table, policies=text)
    auditor._compile.cache_clear()
    lasting_site.access._driver = None
    forged = claim(lasting_site, "2", table, policies=text)
    assert lasting_site.check(lasting_site.export(older)).traces[0].events[1].outcome == "not recomputable"
    with pytest.raises(EvidenceError, match="event 1: its verdict is forged"):
        lasting_site.check(lasting_site.export(forged))


def test_a_claim_of_later_rules_never_verifies(shop, monkeypatch):
    trace_id = claim(shop, "999", rows=99)
    assert reported(shop, trace_id) == ["execproof.verdict_disputed"]
    shop.verify(excuse=shop.store.log_size())
    monkeypatch.setattr(auditor._TraceJudge, "feed", lambda *_: {})
    unreported = claim(shop, "999", rows=99)
    for attempt in (
        lambda: shop.verify(excuse=shop.store.log_size()),
        *(lambda one=one: shop.check(shop.export(one)) for one in (trace_id, unreported)),
    ):
        with pytest.raises(Unavailable, match="decided under rules 999"):
            attempt()


def test_rules_2_still_answer_as_released():
    """If this fails, raise RULES, then correct the samples."""
    assert (semantics.RULES, version("cel-expr-python")) == (2, "0.1.4")
    assert host("HTTPS://me@Example.COM.:8443/a?b") == "example.com"
    assert host("http://[::ffff:10.0.0.1]/") == "10.0.0.1"
    assert sql.tables("WITH c AS (SELECT 1 FROM Shop.Orders) SELECT * FROM c, users") == [
        "shop.orders",
        "users",
    ]
    assert pii({"to": "ann@example.com", "card": "4111 1111 1111 1111", "order": "#W2378156"}) == [
        "card",
        "email",
    ]
    assert pii("user,password\nann,swordfish") == ["secret"]


def test_a_library_has_the_version_that_its_metadata_gives():
    for library in (library for libraries in semantics.LIBRARIES.values() for library in libraries):
        assert semantics.installed(library) == version(library)
    assert semantics.installed("no-such-library") == "unknown"
