"""The command line in the test's own process, where a command costs no start-up."""

import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from execproof.cli import main


def command(*args, code=0):
    """Like the fixture `cli`, for commands that read no input and handle no signal."""
    out, err = StringIO(), StringIO()
    with (
        patch.object(sys, "argv", ["execproof", *map(str, args)]),
        patch("logging.basicConfig"),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    assert (ended.value.code or 0) == code, f"exit {ended.value.code}\n{out.getvalue()}\n{err.getvalue()}"
    return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())
