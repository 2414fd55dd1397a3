import os
import shlex
import subprocess
import sys

import pytest
from in_process import command
from policy_helpers import EXAMPLES

from execproof.cli import COMMANDS, build


def leaves(group, path=()):
    for name, each in group.commands.items():
        if hasattr(each, "commands"):
            yield from leaves(each, (*path, name))
        if each.callback and name == each.name:
            yield (*path, name), each


def test_every_command_is_listed_and_has_an_example_in_its_own_options():
    listed = command("--help").stdout
    assert [name for name in COMMANDS if f"\n  {name} " not in listed] == []
    for path, each in leaves(build()):
        example = command(*path, "--help").stdout.partition("Example: ")[2].partition("\n")[0]
        assert f"execproof {' '.join(path)}" in example
        known = {"--", *(name for option in each.params for name in option.opts)}
        assert {word for word in shlex.split(example) if word.startswith("--")} <= known
        assert all(getattr(option, "help", True) or option.hidden for option in each.params), path


def test_a_misspelt_command_is_named():
    assert "did you mean 'policy'" in command("polcy", code=2).stderr
    assert "did you mean 'check'" in command("policy", "chek", code=2).stderr


def test_completion_is_installed_once_and_completes_in_bash(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/bash")
    command("--install-completion")
    command("--install-completion")
    assert len((tmp_path / ".bashrc").read_text().split()) == 2
    typed = "COMP_WORDS=(execproof policy b); COMP_CWORD=2; _execproof_completion execproof"
    script = f"source ~/.bashrc; {typed}; echo ${{COMPREPLY[@]}}"
    assert subprocess.check_output(["bash", "-c", script], text=True) == "backtest\n"
    for shell, words in [("zsh", "#compdef execproof"), ("fish", "complete --no-files")]:
        monkeypatch.setenv("SHELL", shell)
        assert words in command("--show-completion").stdout
    monkeypatch.setenv("SHELL", "/bin/csh")
    assert "csh" in command("--install-completion", code=2).stderr


@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt, 130), (EOFError, 2)])
def test_an_interruption_does_not_say_that_the_evidence_fails(home, monkeypatch, error, code):
    def interrupted(*_):
        raise error

    monkeypatch.setattr("execproof.policies.sets.load_all", interrupted)
    command("policy", "check", EXAMPLES, code=code)


def test_a_closed_pipe_neither_passes_nor_fails(home):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        done = subprocess.run(
            ["execproof", "policy", "check", EXAMPLES], stdout=closed, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (141, b"")


def test_any_script_prints_in_an_ascii_locale(home, tmp_path, cli):
    (tmp_path / "p.yaml").write_text("policy_set: 退款\npolicies: [{policy_id: a, effect: ALLOW}]", "utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    assert "退款" in cli("policy", "check", "p.yaml", env=ascii_only, encoding="utf-8").stdout


def test_a_guard_and_the_command_line_load_no_slow_library(home):
    source = f"""
import sys
from execproof import Guard
from execproof.cli import build
build()
Guard({str(EXAMPLES / "order.yaml")!r}).trace().open()
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert "cel_expr_python.cel" in loaded
    assert not {"pydantic", "google.protobuf", "rich", "difflib"} & set(loaded)
