import re
from dataclasses import replace
from pathlib import Path

import pytest
from services.records import signed_runs

from execproof.audit.erasure import erase_older
from execproof.audit.store_check import verify_store
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.keys import Keyring
from execproof.sinks import tables
from execproof.sinks.database import _REPLICATED_INSERT, open_client
from execproof.sinks.store import Store
from execproof.streams.embedded import EmbeddedDriver

ROLES = Path(__file__).parents[2] / "deploy" / "clickhouse-roles.sql"


def at(settings, url):
    return replace(settings, clickhouse=url)


def record_a_trace(store):
    runs = signed_runs(Keyring(store.settings.home).writer_key())
    EmbeddedDriver(store.settings, store, lambda: None).pipeline.process(runs)


def test_tls_is_used_on_any_port_and_the_certificate_is_checked(served, clickhouse):
    if clickhouse.real:
        pytest.skip("the certificate of the server given is not known here")
    record_a_trace(Store(at(served, clickhouse.secure_url)))
    assert Store(served).value("SELECT count() FROM events") == 4
    with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        Store(at(served, clickhouse.secure_url.partition("?")[0]))


def test_a_wrong_password_is_named_and_not_shown(served):
    with pytest.raises(Unavailable, match="Authentication failed") as refusal:
        Store(at(served, re.sub(":[^:@]*@", ":hunter2@", served.clickhouse)))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8123", "tcp://127.0.0.1:9000", "http://u:hunter2/@127.0.0.1", "http://127.0.0.1/other"]
)
def test_a_setting_that_is_no_http_url_is_refused(served, url):
    with pytest.raises(InputError, match="the clickhouse setting") as refusal:
        Store(at(served, url))
    assert "hunter2" not in str(refusal.value)


def test_each_role_can_do_its_job_and_no_more(served):
    admin, name = open_client(served), served.database
    password = re.search(":([^:@]*)@", served.clickhouse)[1]
    for statement in filter(str.strip, ROLES.read_text().replace("execproof", name).split(";\n")):
        admin.command(statement)
    roles = [f"{name}_{role}" for role in ("owner", "eraser", "worker", "reader")]
    for role in roles:
        admin.command(f"CREATE USER {role}_user IDENTIFIED BY '{password}' DEFAULT ROLE {role}")

    def store_of(role):
        return Store(at(served, re.sub("//[^:]*:", f"//{name}_{role}_user:", served.clickhouse)))

    try:
        with pytest.raises(Unavailable, match="CREATE DATABASE"):
            store_of("worker")
        store_of("owner")
        record_a_trace(store_of("worker"))
        assert store_of("reader").value("SELECT count() FROM events") == 4
        assert verify_store(store_of("reader")).traces == 1
        assert erase_older(store_of("eraser"), days=1e-9) == 4
        erase = "ALTER TABLE event_rows UPDATE content = '' WHERE 1"
        with pytest.raises(Unavailable, match="ACCESS_DENIED"):
            record_a_trace(store_of("reader"))
        for role, statement in [
            ("worker", erase),
            ("worker", "TRUNCATE log_rows"),
            ("eraser", "DROP TABLE log_rows"),
        ]:
            with pytest.raises(Unavailable, match="ACCESS_DENIED"):
                store_of(role).command(statement)
    finally:
        admin.command(f"DROP USER {', '.join(f'{role}_user' for role in roles)}")
        admin.command(f"DROP ROLE {', '.join(roles)}")


def test_a_migration_keeps_the_rows_and_an_older_release_refuses_the_result(served, monkeypatch, tmp_path):
    record_a_trace(Store(served))
    script = tmp_path / "next.sql"
    script.write_text("ALTER TABLE event_rows ADD COLUMN IF NOT EXISTS added UInt8 DEFAULT 7;\n")
    with monkeypatch.context() as newer:
        newer.setattr(tables, "MIGRATIONS", (*tables.MIGRATIONS, str(script)))
        assert Store(served).value("SELECT sum(added) FROM event_rows") == 28
    with pytest.raises(InputError, match="needs a newer release"):
        Store(served)


def test_an_interrupted_migration_is_finished_by_the_next_start(served):
    store = Store(served)
    record_a_trace(store)
    store.command("DROP TABLE schema_versions")
    store.command("DROP VIEW events")
    assert Store(served).value("SELECT count() FROM events") == 4


def test_the_engine_accepts_the_replicated_tables_and_their_settings(served):
    """chDB has no Keeper, so this is as far as replication can be taken here."""
    store = Store(served)
    for statement in tables.statements(0, served.database, replicated=True):
        parsed = store.value("SELECT formatQuerySingleLine({text:String})", text=statement)
        if parsed.startswith("CREATE TABLE"):
            engine = re.search(r"ENGINE = (\w+)", parsed)[1]
            sql = "SELECT supports_replication FROM system.table_engines WHERE name = {engine:String}"
            assert store.value(sql, engine=engine) == 1
    assert store.client.command("SELECT 1", settings=_REPLICATED_INSERT) == 1
