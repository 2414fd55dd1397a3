"""Completion of the command's words in bash, zsh and fish."""

import os
from pathlib import Path

import click

from execproof.schemas.errors import InputError

# shell: (where its script goes, the start-up file that must load it, the line that does)
_PLACES = {
    "bash": (".bash_completions/execproof.sh", ".bashrc", "source ~/.bash_completions/execproof.sh"),
    "zsh": (".zfunc/_execproof", ".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit"),
    "fish": (".config/fish/completions/execproof.fish", None, ""),
}


def _script(root: click.Command) -> tuple[str, str]:
    """The user's shell, and the script for it."""
    from click.shell_completion import get_completion_class

    shell = Path(os.environ.get("SHELL", "")).name
    completion = get_completion_class(shell)
    if completion is None or shell not in _PLACES:
        raise InputError(f"completion is for bash, zsh and fish, but SHELL names {shell or 'none'}")
    return shell, completion(root, {}, "execproof", "_EXECPROOF_COMPLETE").source()


def show_completion(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        print(_script(context.command)[1])
        context.exit()


def install_completion(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if not asked or context.resilient_parsing:
        return
    shell, script = _script(context.command)
    name, start_up, line = _PLACES[shell]
    file = Path.home() / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(script, "utf-8")
    if start_up:
        with (Path.home() / start_up).open("a+b") as lines:
            lines.seek(0)
            if line.encode() not in lines.read():
                lines.write(f"\n{line}\n".encode())
    print(f"Wrote {file}. Completion works in each new {shell}.")
    context.exit()
