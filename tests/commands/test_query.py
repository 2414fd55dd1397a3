import csv
import io
import json
import sys

import pytest

from execproof import Guard
from execproof.cli import main

HOSTILE = '=HYPERLINK("x")\x1b[2J[bold]\u202e'


@pytest.fixture
def run(home, capsys, monkeypatch):
    def in_process(*args, code=0):
        monkeypatch.setattr(sys, "argv", ["execproof", *args])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert exit.value.code == code, printed.err
        return printed.out if code == 0 else printed.err

    return in_process


def test_agent_text_stays_text_in_every_format(run):
    guard = Guard(None, agent=HOSTILE)
    with guard.trace(user=HOSTILE) as trace:
        trace.thought(HOSTILE)
    guard.flush()
    sql = "SELECT text, -1 AS number FROM events WHERE kind = 'thought';"
    assert json.loads(run("query", sql, "--format", "json")) == [{"text": HOSTILE, "number": -1}]
    assert list(csv.reader(io.StringIO(run("query", sql, "--format", "CSV"))))[1] == ["'" + HOSTILE, "-1"]
    for shown in (run("query", sql), run("show", trace.id), run("show", trace.id.upper(), "--full")):
        assert r"\x1b[2J[bold]\u202e" in shown
        assert not {"\x1b", "\u202e"} & set(shown)
    assert run("query", "SELECT * FROM violations", "--format", "json") == "[]\n"


def test_a_query_changes_nothing(run, tmp_path):
    for sql in (
        "DROP VIEW events",
        "INSERT INTO policy_rows VALUES ('a', 'b')",
        "SELECT 1; DROP VIEW events",
        "SELECT 1 SETTINGS readonly = 0",
        f"SELECT 1 into\noutfile '{tmp_path}/written'",
        f"INSERT INTO FUNCTION file('{tmp_path}/written') SELECT 1",
    ):
        run("query", sql, code=2)
    assert not (tmp_path / "written").exists()
    assert "INTO OUTFILE" in run("query", "SELECT 'INTO OUTFILE', count() FROM events")


def test_mistakes_are_named(run, tmp_path):
    assert "evnts" in run("query", "SELECT * FROM evnts", code=2)
    assert "DESCRIBE events" in run("query", "SELECT policy FROM violations", code=2)
    assert "user_id" in run("query", "DESCRIBE events")
    assert "Syntax error" in run("query", "SELEC 1", code=2)
    assert "no trace" in run("show", "a" * 32, code=2)
    assert "not a trace id" in run("show", "x' OR 1", code=2)
    (tmp_path / "execproof.toml").write_text('\ufeffKafak = "localhost"\r\n', "utf-8")
    assert "did you mean 'kafka'" in run("query", "SELECT 1", code=2)


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "execproof.audit.sql", raising=False)
    monkeypatch.setitem(sys.modules, "clickhouse_connect.driver.exceptions", None)
    assert "'server'" in run("query", "SELECT 1", code=2)
