"""Thin layers that put a framework's tool calls through a Guard."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str, *packages: str) -> Iterator[None]:
    """Around an import of those packages: names the extra that brings them."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in packages:
            raise
        message = f"this needs the extra '{extra}'; in a checkout, run: pip install '.[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
