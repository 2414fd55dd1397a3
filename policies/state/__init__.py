"""Where counters, history and approvals are kept."""

from pathlib import Path

from execproof.policies.state.base import State
from execproof.schemas.errors import InputError
from execproof.schemas.settings import Settings

_REDIS = ("redis", "rediss", "valkey", "valkeys", "unix")


def open_state(settings: Settings) -> State:
    """The store that the settings name. It connects when first used."""
    address = settings.state or str(settings.home / "state" / "state.db")
    scheme, separator, rest = address.partition("://")
    if separator and scheme in _REDIS:
        try:
            from execproof.policies.state.redis import RedisState
        except ModuleNotFoundError:
            raise InputError("a Redis or Valkey store needs: pip install 'execproof[redis]'") from None
        return RedisState(address, settings.topic_prefix)
    path = Path("/" + rest.lstrip("/") if scheme == "sqlite" and separator else address).expanduser()
    # A relative path would give each working folder its own totals.
    if (separator and scheme != "sqlite") or not path.is_absolute():
        raise InputError("the state setting is redis://host:port/db, or the absolute path of a SQLite file")
    from execproof.policies.state.sqlite import SqliteState

    return SqliteState(path)
