"""Where alerts go: Slack's incoming webhooks, and Standard Webhooks."""

import base64
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from hashlib import sha256
from typing import ClassVar

from standardwebhooks import Webhook

from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json
from execproof.schemas.findings import Violation
from execproof.sinks.posting import Poster, checked_url

MIN_SECRET_BYTES = 24  # Standard Webhooks' own lower bound
_JSON = {"content-type": "application/json"}
_KEYS = ("slack", "webhook", "secret", "policies")
_LISTED_POLICIES = 10


def channel_name(entry: str) -> str:
    """`alert_to_slack(#Risk)`, `webhook("risk")`, `#risk` and `risk` all name the channel `risk`."""
    called = re.fullmatch(r"[\w.]+\s*\((.*)\)", entry.strip(), re.DOTALL)
    name = (called[1] if called and called[1].strip() else entry).strip()
    return name.strip("'\"").removeprefix("#").casefold()


@dataclass(frozen=True)
class Channel(ABC):
    name: str
    url: str = field(repr=False)
    policies: tuple[str, ...]  # patterns of ids that it hears of, whatever their `on_violation` says

    most: ClassVar[int]  # violations in one message
    storm_seconds: ClassVar[float]  # between messages, once a burst is spent

    def wants(self, violation: Violation) -> bool:
        named = any(channel_name(entry) == self.name for entry in violation.notify)
        return named or any(fnmatchcase(violation.policy_id, pattern) for pattern in self.policies)

    @abstractmethod
    def send(self, poster: Poster, violations: Sequence[Violation]) -> None: ...


@dataclass(frozen=True)
class Slack(Channel):
    most = 20_000
    storm_seconds = 30

    def send(self, poster: Poster, violations: Sequence[Violation]) -> None:
        groups: dict[tuple[str, bool], list[Violation]] = {}
        for violation in violations:
            groups.setdefault((violation.policy_id, violation.blocked), []).append(violation)
        listed = list(groups.values())
        parts = [_describe(group) for group in listed[:_LISTED_POLICIES]]
        if rest := listed[_LISTED_POLICIES:]:
            parts.append(f"And {sum(map(len, rest)):,} more, under {len(rest)} other policies.")
        text = "\n\n".join(parts)
        # In a plain_text block Slack makes no mention, link or format of what an agent wrote.
        blocks = [
            {"type": "section", "text": {"type": "plain_text", "text": part, "emoji": False}}
            for part in parts
        ]
        message = {
            "text": text,
            "blocks": blocks,
            "mrkdwn": False,
            "unfurl_links": False,
            "unfurl_media": False,
        }
        poster.post(to_json(message), lambda: _JSON)


def _describe(group: Sequence[Violation]) -> str:
    """Under 3,000 characters, Slack's limit for a section, even if every character is escaped."""
    first, outcome = group[0], "Blocked" if group[0].blocked else "Flagged"
    lines = [f"{outcome} by {_inert(first.policy_id, 80)}: {_inert(first.reason, 240)}"]
    if len(group) > 1:
        traces, last = len({each.trace_id for each in group}), max(each.time for each in group)
        lines.append(
            f"{len(group):,} times in {traces:,} traces, until {last:%Y-%m-%d %H:%M:%S} UTC. The first:"
        )
    facts = {"agent": first.agent, "tool": first.tool, "user": first.user_id}
    named = [f"{name} {_inert(value, 60)}" for name, value in facts.items() if value]
    lines.append(", ".join([f"{first.time:%Y-%m-%d %H:%M:%S} UTC", *named]))
    return "\n".join([*lines, f"execproof show {_inert(first.trace_id, 32)}"])


def _inert(text: str, width: int) -> str:
    cut = text if len(text) <= width else f"{text[: width - 1]}…"
    one_line = "".join(character if character.isprintable() else " " for character in cut)
    return one_line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


@dataclass(frozen=True)
class StandardWebhook(Channel):
    keys: tuple[bytes, ...] = field(repr=False)

    most = 200
    storm_seconds = 1

    def send(self, poster: Poster, violations: Sequence[Violation]) -> None:
        message_id = "msg_" + sha256("".join(each.id for each in violations).encode()).hexdigest()[:32]
        data = {"channel": self.name, "violations": violations}
        body = to_json({"type": "execproof.violations", "timestamp": violations[0].time, "data": data})

        def headers() -> dict[str, str]:
            now = datetime.now(UTC)
            signatures = (Webhook(key).sign(message_id, now, body.decode()) for key in self.keys)
            return _JSON | {
                "webhook-id": message_id,
                "webhook-timestamp": str(int(now.timestamp())),
                "webhook-signature": " ".join(signatures),
            }

        status, _ = poster.post(body, headers, final=(413,) if len(violations) > 1 else ())
        if status == 413:
            self.send(poster, violations[: len(violations) // 2])
            self.send(poster, violations[len(violations) // 2 :])


def read_channels(written: Mapping[str, Mapping[str, str]], resolve: Callable[[str], str]) -> list[Channel]:
    """From the `channels` setting. `resolve` gives the value behind a reference to a secret."""
    channels: dict[str, Channel] = {}
    for title, given in written.items():
        try:
            if (name := channel_name(title)) in channels or not name:
                raise InputError("its name is empty, or that of another channel")
            channels[name] = _channel(name, {key.lower(): resolve(value) for key, value in given.items()})
        except InputError as error:
            raise InputError(f"channel {title!r}: {error}") from None
    return list(channels.values())


def _channel(name: str, values: dict[str, str]) -> Channel:
    if unknown := values.keys() - set(_KEYS):
        raise InputError(f"unknown key {min(unknown)!r}; known: {', '.join(_KEYS)}")
    policies = tuple(filter(None, map(str.strip, values.pop("policies", "").split(","))))
    if values.keys() == {"slack"}:
        return Slack(name, checked_url(values["slack"], "slack"), policies)
    if values.keys() != {"webhook", "secret"}:
        raise InputError("it needs either `slack`, or `webhook` and `secret`")
    try:
        secrets = (secret.removeprefix("whsec_").rstrip("=") for secret in values["secret"].split())
        keys = tuple(base64.b64decode(text + "=" * (-len(text) % 4), validate=True) for text in secrets)
    except ValueError:
        keys = ()
    if min(map(len, keys), default=0) < MIN_SECRET_BYTES:
        raise InputError(f"secret: expected whsec_ and the base64 of {MIN_SECRET_BYTES} or more random bytes")
    return StandardWebhook(name, checked_url(values["webhook"], "webhook"), policies, keys)
