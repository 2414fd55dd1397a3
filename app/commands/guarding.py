"""The Guard of a command that stands in front of an agent."""

from pathlib import Path
from typing import TYPE_CHECKING

from execproof.schemas.errors import InputError

if TYPE_CHECKING:
    from execproof.producers.guard import Guard


def chosen_guard(
    policies: Path | None,
    record_only: bool,
    agent: str,
    home: Path | None = None,
    policy_set: str | None = None,
) -> "Guard":
    """Allowing every call must be asked for, so that a forgotten option cannot turn the policies off."""
    from execproof.producers.guard import Guard
    from execproof.schemas.settings import load_settings

    if record_only and policies:
        raise InputError("give --policies or --record-only, not both")
    settings = load_settings(home=home, policies=policies)
    if settings.policies is None and not record_only:
        raise InputError("no policies are set: give --policies FILE, or --record-only to allow every call")
    return Guard(None if record_only else settings.policies, agent, policy_set=policy_set, settings=settings)
