"""Running the examples of a page of the manual."""

import re
import shlex
from pathlib import Path

from evidence import run_agent

ROOT = Path(__file__).resolve().parent.parent


def blocks(page, *languages):
    """The page's fenced blocks in these languages, as (language, text)."""
    found = re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [block for block in found if block[0] in languages]


def write_files(page):
    """Save, in the working folder, each block whose first line is a comment with a file's name."""
    for _, text in blocks(page, "yaml", "toml", "python"):
        if named := re.match(r"# ([\w./-]+\.\w+)\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text, "utf-8")


def run_python(page):
    """Run the page's Python blocks as one program, and return what it prints."""
    write_files(page)
    program = "\n".join(text for _, text in blocks(page, "python"))
    assert program
    return run_agent(program)


def commands(page):
    """The arguments of each `execproof` line in the page's shell blocks."""
    lines = (line for _, text in blocks(page, "sh") for line in text.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("execproof ")]
