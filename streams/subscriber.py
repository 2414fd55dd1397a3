"""Subscribing to violations: from Kafka's topic, or embedded from the store."""

import os
import re
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Protocol, Self

from execproof.schemas.errors import InputError
from execproof.schemas.findings import EPOCH, Violation, to_micros
from execproof.schemas.settings import Settings, load_settings

REMEMBERED_IDS = 10_000
_WAIT_SECONDS = 0.2


class Feed(Protocol):
    @property
    def caught_up(self) -> bool:
        """The last read found nothing more to come."""

    def read(self, seconds: float) -> list[tuple[Violation, Any]]:
        """The next violations, each with its place. Waits that long for the first."""

    def mark(self, place: Any) -> None:
        """The group has handled everything up to and including this place."""

    def close(self) -> None: ...


def violations(
    group: str | None = None,
    *,
    since: datetime | timedelta | None = None,
    follow: bool = True,
    home: str | os.PathLike[str] | None = None,
    settings: Settings | None = None,
) -> "Subscription":
    """Violations as they are found, for a `for` or `async for` loop. Delivery is at least once.

    A `group` goes on where it stopped, and its members share the work. `since` is where to begin
    otherwise: by default now, or for a new group the oldest violation. Without `follow`, the loop
    ends once it has caught up.
    """
    settings = settings or load_settings(home=home and Path(home))
    if group is not None and not re.fullmatch(r"\w[\w.-]{0,99}", group, re.ASCII):
        raise InputError(f"a group's name is 1 to 100 letters, digits, '.', '_' and '-', not {group[:120]!r}")
    if since is None:
        since = EPOCH if group or not follow else timedelta(0)
    moment = datetime.now(UTC) - since if isinstance(since, timedelta) else since.astimezone(UTC)
    return Subscription(_open_feed(settings, group, max(to_micros(moment), 0)), follow)


def _open_feed(settings: Settings, group: str | None, since: int) -> Feed:
    if settings.kafka:
        from execproof.streams.topic_feed import TopicFeed

        return TopicFeed(settings, group, since)
    try:
        from execproof.streams.store_feed import StoreFeed
    except ModuleNotFoundError as error:
        raise InputError(
            "without Kafka this needs the extra 'server'; in a checkout, run: pip install '.[server]'"
        ) from error
    return StoreFeed(settings, group, since)


class Subscription:
    """A violation counts as handled once the loop asks for the next. Leaving the loop closes it."""

    def __init__(self, feed: Feed, follow: bool) -> None:
        self._feed, self._follow = feed, follow
        self._lock = threading.Lock()
        self._closed = False
        self._seen: OrderedDict[str, None] = OrderedDict()
        self._unmarked: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Violation]:
        with self:
            while (batch := self._next_batch()) is not None:
                yield from self._hand_over(batch)

    async def __aiter__(self) -> AsyncIterator[Violation]:
        import asyncio

        try:
            while (batch := await asyncio.to_thread(self._next_batch)) is not None:
                for violation in self._hand_over(batch):
                    yield violation
        finally:
            await asyncio.to_thread(self.close)

    def poll(self, seconds: float = 1.0) -> list[Violation]:
        """A batch, for callers that confirm with `commit`. It may be empty."""
        with self._lock:
            batch = [] if self._closed else self._feed.read(seconds)
        if batch:
            self._unmarked = batch[-1][1]
        return [violation for violation, _ in batch if self._is_new(violation)]

    def commit(self) -> None:
        """All that was handed over so far is handled, as before a `break`."""
        with self._lock:
            if self._unmarked is not None and not self._closed:
                self._feed.mark(self._unmarked)
            self._unmarked = None

    def close(self) -> None:
        """Another thread may call it, to end the loop."""
        closed, self._closed = self._closed, True
        with self._lock:
            if not closed:
                self._feed.close()

    def _next_batch(self) -> list[tuple[Violation, Any]] | None:
        while not self._closed:
            with self._lock:
                if self._closed:
                    break
                if batch := self._feed.read(_WAIT_SECONDS):
                    return batch
                if self._feed.caught_up and not self._follow:
                    break
        return None

    def _hand_over(self, batch: list[tuple[Violation, Any]]) -> Iterator[Violation]:
        for violation, place in batch:
            if self._closed:
                return
            self._unmarked = place
            if self._is_new(violation):
                yield violation
            self.commit()

    def _is_new(self, violation: Violation) -> bool:
        """Workers publish again after a restart; most such repeats stop here."""
        if violation.id in self._seen:
            return False
        self._seen[violation.id] = None
        if len(self._seen) > REMEMBERED_IDS:
            self._seen.popitem(last=False)
        return True
