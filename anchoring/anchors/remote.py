"""Reaching an anchor: secrets by reference, and HTTP with bounded time and size."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from execproof.schemas.errors import InputError, Unavailable

if TYPE_CHECKING:
    import httpx

TIMEOUT_SECONDS = 20
MAX_REPLY_BYTES = 64 * 1024


def is_reference(text: str) -> bool:
    return text.startswith(("env:", "file:"))


def absolute(text: str) -> str:
    """A `file:` reference that works from any folder. Other text is unchanged."""
    return f"file:{Path(text[5:]).expanduser().absolute()}" if text.startswith("file:") else text


def resolve(text: str) -> str:
    """The value behind `env:NAME` or `file:PATH`. Other text is its own value."""
    if text.startswith("env:"):
        if not os.environ.get(text[4:]):
            raise InputError(f"the environment variable {text[4:]} is not set")
        return os.environ[text[4:]].strip()
    if text.startswith("file:"):
        try:
            return Path(text[5:]).read_text("utf-8-sig").strip()
        except OSError as error:
            raise InputError(f"{text[5:]}: {error.strerror}") from None
        except ValueError:
            raise InputError(f"{text[5:]}: not UTF-8 text") from None
    return text


def checked_url(text: str) -> str:
    """A URL, or a reference to one, as it is saved."""
    try:
        parts = urlsplit(resolve(text))
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except InputError:
        raise
    except ValueError:
        usable = False
    if not usable:
        raise InputError("an anchor's URL has the form http://HOST/PATH or https://HOST/PATH")
    if parts.username is not None and not is_reference(text):
        raise InputError(
            "a URL with a password is not saved; put it elsewhere and give env:NAME or file:PATH"
        )
    return absolute(text)


def shown(url: str) -> str:
    """A URL fit for messages. Paths and queries are left out, since they can hold API keys."""
    if is_reference(url):
        return url
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


def quoted(text: bytes | str) -> str:
    """A service's own words, short and harmless in a terminal."""
    return repr((text if isinstance(text, str) else text.decode(errors="replace")).strip()[:200])


@contextmanager
def posting(url: str, path: str = "", **request: Any) -> Iterator["httpx.Response"]:
    """A response whose body is still to be read."""
    import httpx

    try:
        target = httpx.URL(resolve(url))
        if path:
            target = target.copy_with(path=target.path.rstrip("/") + path)
        headers = {"Accept-Encoding": "identity"} | request.pop("headers", {})
        with httpx.stream("POST", target, headers=headers, timeout=TIMEOUT_SECONDS, **request) as response:
            yield response
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Unavailable(f"cannot reach {shown(url)}: {type(error).__name__} {quoted(str(error))}") from None


def post(url: str, path: str = "", **request: Any) -> tuple[int, bytes]:
    """The status and body of a short reply."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    body = b""
    with posting(url, path, **request) as response:
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > MAX_REPLY_BYTES:
                raise Unavailable(f"{shown(url)} answered with more than {MAX_REPLY_BYTES} bytes")
            if time.monotonic() > deadline:
                raise Unavailable(f"{shown(url)} did not finish its answer in {TIMEOUT_SECONDS} s")
        return response.status_code, body


def ask(url: str, path: str = "", **request: Any) -> bytes:
    """The body of a short reply, whose status must be 200."""
    status, body = post(url, path, **request)
    if status != 200:
        raise refusal(url, status, body)
    return body


def require(extra: str, package: str) -> None:
    if find_spec(package) is None:
        raise Unavailable(
            f"this anchor needs the extra '{extra}'; in a checkout, run: pip install '.[{extra}]'"
        )


def refusal(url: str, status: int, body: bytes) -> Unavailable:
    return Unavailable(f"{shown(url)} answered HTTP {status}: {quoted(body)}")
