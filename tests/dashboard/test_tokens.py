import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from manual import commands

from execproof.commands.tokens import app
from execproof.schemas.errors import InputError
from execproof.schemas.tokens import Tokens


def test_only_the_exact_secret_finds_its_token_and_the_home_does_not_hold_it(home):
    secret = Tokens(home).create("risk-desk", ["Editor", "approver"])
    token = Tokens(home).find(secret)
    assert (token.name, token.roles) == ("risk-desk", ("approver", "editor"))
    for wrong in (secret[:-1], secret + "0", "", token.digest, "\ud800"):
        assert Tokens(home).find(wrong) is None
    assert secret[-32:] not in (home / "tokens.json").read_text()
    assert (home / "tokens.json").stat().st_mode & 0o077 == 0


def test_a_running_server_sees_revocation_and_expiry(home):
    server = Tokens(home)
    secret = Tokens(home).create("a", ["viewer"])
    assert server.find(secret)
    Tokens(home).revoke("A")
    assert server.find(secret) is None
    brief = Tokens(home).create("b", ["viewer"], days=1e-9)
    time.sleep(0.001)
    assert server.find(brief) is None


def test_racing_writers_lose_no_token(home):
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda n: Tokens(home).create(f"t{n}", ["viewer"]), range(8)))
    assert all(map(Tokens(home).find, made))


@pytest.mark.parametrize(
    ("name", "roles", "days", "cause"),
    [
        ("TAKEN", ["viewer"], None, "already"),
        ("a\nb", ["viewer"], None, "printable"),
        ("a", ["admin"], None, "one of"),
        ("a", ["agent", "approver"], None, "no other role"),
        ("a", ["viewer"], float("nan"), "days"),
    ],
)
def test_refusals(home, name, roles, days, cause):
    Tokens(home).create("taken", ["viewer"])
    with pytest.raises(InputError, match=cause):
        Tokens(home).create(name, roles, days)


def test_an_unknown_version_is_refused_by_name(home):
    home.mkdir()
    (home / "tokens.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="version 2"):
        Tokens(home).find("x")


def test_the_commands_of_the_manual(home):
    def run(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    first, second, listed, _ = [
        run(*words[1:]) for words in commands("docs/dashboard.md") if words[0] == "tokens"
    ]
    assert "risk-desk" in listed and first.strip() not in listed
    assert Tokens(home).find(first.strip()) is None
    assert Tokens(home).find(second.strip()).roles == ("approver", "editor")
    with pytest.raises(InputError, match="no token named"):
        run("revoke", "risk-desk")
