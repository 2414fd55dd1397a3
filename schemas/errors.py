"""The three ways in which execproof refuses, each with its exit code."""


class ExecproofError(Exception):
    """A refusal whose message names the cause, the place and what to do next."""

    exit_code = 2


class InputError(ExecproofError, ValueError):
    """A file, setting or argument is wrong."""


class EvidenceError(ExecproofError):
    """Evidence was read and does not hold."""

    exit_code = 1


class Unavailable(ExecproofError):
    """Something needed is out of reach, so nothing was concluded. Trying again may work."""

    exit_code = 3
