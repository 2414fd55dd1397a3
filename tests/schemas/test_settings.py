import pytest

from execproof.schemas.errors import InputError
from execproof.schemas.settings import load_settings


def test_the_nearest_file_places_the_home_and_variables_win(home, tmp_path, monkeypatch):
    monkeypatch.delenv("EXECPROOF_HOME")
    written = '\ufeff\r\nPolicies = "rules/shop.yaml"\r\n\r\nidle_seconds = 5\r\nkafka = "kafka://me:secret@a:1"\r\n'
    (tmp_path / "execproof.toml").write_bytes(written.encode())
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir(tmp_path / "deep")
    monkeypatch.setenv("EXECPROOF_IDLE_SECONDS", "7")
    monkeypatch.setenv("EXECPROOF_CHANNELS", '{"risk": {"slack": "x"}}')
    settings = load_settings()
    assert (settings.home, settings.policies) == (tmp_path / ".execproof", tmp_path / "rules" / "shop.yaml")
    assert (settings.idle_seconds, settings.channels) == (7, {"risk": {"slack": "x"}})
    assert "secret" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('clickhose = "x"', "did you mean 'clickhouse'"),
        ("idle_seconds = -1", "idle_seconds"),
        ("idle_seconds = nan", "idle_seconds"),
        ('database = "a; DROP"', "database"),
        ("home = 3", "expected a path"),
        ('policies = ""', "policies: expected a path, but it is blank"),
        ('home = "~no-such-user/x"', "home: expected a path"),
        ('```toml\nkafka = "a"\n```', "remove the Markdown fence on line 1"),
        ('kafka =\xa0"a"', "no-break spaces on line 1"),
        ("\nkafka = \u201ca\u201d", "straight quotes for the curly ones on line 2"),
        ('kafka = "a"\nKAFKA = "b"', "set twice"),
        ("\nkafka = localhost", "line 2"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(home, tmp_path, text, complaint):
    (tmp_path / "execproof.toml").write_text(text, "utf-8")
    with pytest.raises(InputError, match=rf"execproof\.toml.*{complaint}"):
        load_settings()


def test_a_bad_variable_is_named(home, monkeypatch):
    monkeypatch.setenv("EXECPROOF_RETENTION_DAYS", "a week")
    with pytest.raises(InputError, match="EXECPROOF_RETENTION_DAYS"):
        load_settings()
