"""Posting to an outside receiver until it accepts."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from urllib.parse import urlsplit

import httpx
import tenacity

from execproof.schemas.errors import InputError

TIMEOUT_SECONDS = 10
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 300.0
MAX_REPLY_BYTES = 64 << 10

log = logging.getLogger("execproof")


class Stopped(Exception):
    """The service was stopped before the receiver accepted."""


class _Refused(Exception):
    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.seconds = int(retry_after) if retry_after.isdecimal() and len(retry_after) < 9 else 0


def checked_url(url: str, place: str) -> str:
    """Messages never repeat it, because a Slack address is a credential."""
    try:
        parts = urlsplit(url := url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and httpx.URL(url).host:
            return url
    except (ValueError, httpx.InvalidURL):
        pass
    raise InputError(f"{place}: expected an http:// or https:// address")


class Poster:
    """For one thread. `report` hears the cause of each failure, and None at each success."""

    def __init__(
        self,
        name: str,
        url: str,
        stop: threading.Event,
        report: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        self._name, self._url, self._stop, self._report = name, url, stop, report
        self._client = httpx.Client(timeout=TIMEOUT_SECONDS)
        logging.getLogger("httpx").setLevel(logging.WARNING)  # at INFO it logs each address

    def close(self) -> None:
        self._client.close()

    def post(
        self, body: bytes, headers: Callable[[], Mapping[str, str]], final: Collection[int] = ()
    ) -> tuple[int, bytes]:
        """Returns at a 2xx status, or at one in `final`. Raises `Stopped`."""
        backoff = tenacity.wait_exponential(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)

        def wait(state: tenacity.RetryCallState) -> float:
            refused = state.outcome and state.outcome.exception()
            assert isinstance(refused, _Refused)
            seconds = min(max(backoff(state), refused.seconds), 3600)
            log.warning("%s: %s; trying again in %.0f s", self._name, refused, seconds)
            self._report(str(refused))
            return seconds

        retrying = tenacity.Retrying(self._sleep, wait=wait, retry=tenacity.retry_if_exception_type(_Refused))
        answer = retrying(self._attempt, body, headers, final)
        self._report(None)
        return answer

    def _sleep(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise Stopped

    def _attempt(
        self, body: bytes, headers: Callable[[], Mapping[str, str]], final: Collection[int]
    ) -> tuple[int, bytes]:
        try:
            with self._client.stream("POST", self._url, content=body, headers=headers()) as response:
                if not response.is_success and response.status_code not in final:
                    raise _Refused(f"HTTP {response.status_code}", response.headers.get("retry-after", ""))
                return response.status_code, next(response.iter_bytes(MAX_REPLY_BYTES), b"")
        except httpx.HTTPError as error:
            raise _Refused(type(error).__name__) from None
