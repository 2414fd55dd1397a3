"""Sends each violation to the channels that its policy's `on_violation` names.

Every channel is a consumer group of its own, which moves on only once the receiver has accepted. So an
outage loses nothing and holds up no other channel.
"""

import time
from contextlib import closing
from datetime import timedelta
from functools import partial
from hashlib import sha256
from pathlib import Path

from execproof.anchoring.anchors.remote import resolve
from execproof.schemas.files import write_whole
from execproof.schemas.findings import Violation
from execproof.schemas.settings import Settings
from execproof.sinks.channels import Channel, channel_name, read_channels
from execproof.sinks.posting import Poster
from execproof.sinks.store import Store
from execproof.streams.background import Deliveries
from execproof.streams.subscriber import violations

BURST = 5  # messages that may follow each other before violations are gathered
GAP_SECONDS = 1.0  # Slack's limit
NEW_CHANNEL_HEARS = timedelta(days=1)
_POLL_SECONDS = 0.2
_RECENTLY_NAMED = """
    SELECT DISTINCT arrayJoin(notify) FROM violation_rows WHERE stored > now() - INTERVAL 7 DAY LIMIT 100"""


def _group(channel: Channel) -> str:
    return "alerts." + sha256(channel.name.encode()).hexdigest()[:16]


def _failure_file(settings: Settings, channel: Channel) -> Path:
    return settings.home / "subscribers" / f"{_group(channel)}.failing"


class _Pace:
    """A token bucket, with a least gap between messages."""

    def __init__(self, refill_seconds: float) -> None:
        self._refill = refill_seconds
        self._full_at = self._sent_at = float("-inf")

    def allows(self, overflowing: bool) -> bool:
        now = time.monotonic()
        has_token = now >= self._full_at - (BURST - 1) * self._refill
        return now >= self._sent_at + GAP_SECONDS and (has_token or overflowing)

    def spend(self) -> None:
        now = self._sent_at = time.monotonic()
        self._full_at = min(max(self._full_at, now) + self._refill, now + BURST * self._refill)


class Alerts(Deliveries):
    """Raises `InputError` if a channel is wrongly written."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        channels = read_channels(settings.channels, resolve)
        super().__init__({f"channel {each.name}": partial(self._serve, each) for each in channels})

    def _serve(self, channel: Channel) -> None:
        poster = Poster(f"channel {channel.name}", channel.url, self.stopping, partial(self._note, channel))
        pace = _Pace(channel.storm_seconds)
        waiting: list[Violation] = []
        with (
            closing(poster),
            violations(_group(channel), since=NEW_CHANNEL_HEARS, settings=self._settings) as subscription,
        ):
            while not self.stopping.is_set():
                if len(waiting) < channel.most:
                    waiting += filter(channel.wants, subscription.poll(_POLL_SECONDS))
                else:
                    self.stopping.wait(_POLL_SECONDS)
                if waiting and pace.allows(overflowing=len(waiting) >= channel.most):
                    for start in range(0, len(waiting), channel.most):
                        if start and self.stopping.wait(GAP_SECONDS):
                            return
                        channel.send(poster, waiting[start : start + channel.most])
                        pace.spend()
                    waiting = []
                if not waiting:
                    subscription.commit()

    def _note(self, channel: Channel, failure: str | None) -> None:
        file = _failure_file(self._settings, channel)
        write_whole(file, failure.encode()) if failure else file.unlink(missing_ok=True)


def channel_faults(settings: Settings, store: Store) -> list[str]:
    """Channels that are named but not configured, and those that this home's worker cannot reach."""
    channels = read_channels(settings.channels, resolve)
    entries = {row[0] for row in store.select(_RECENTLY_NAMED)}
    if settings.policies:
        from execproof.policies.sets import load_all

        for policies in load_all(settings.policies).values():
            entries.update(entry for each in policies.policies.values() for entry in each.form.on_violation)
    missing = {channel_name(entry) for entry in entries} - {channel.name for channel in channels}
    faults = [
        f"{name!r} is named by on_violation but not configured in `channels`" for name in sorted(missing)
    ]
    for channel in channels:
        try:
            faults.append(
                f"{channel.name!r} is failing: {_failure_file(settings, channel).read_text('utf-8')}"
            )
        except FileNotFoundError:
            continue
    return faults
