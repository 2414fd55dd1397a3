"""Enrolling, rotating and revoking keys. Where the home signs a log, each change is an entry in it."""

import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from msgspec.structs import replace

from execproof.schemas.entries import Notice
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.keys import LOG, WRITER, Keyring, KnownKey, PublicKey, Role
from execproof.schemas.settings import Settings

if TYPE_CHECKING:
    from execproof.sinks.store import Store


def signs_a_log(settings: Settings) -> bool:
    """False in the home of an agent that only ships to Kafka."""
    return not settings.kafka or bool(settings.clickhouse and Keyring(settings.home).has(LOG))


def all_keys(settings: Settings) -> list[KnownKey]:
    keyring = Keyring(settings.home)
    return [*(keyring.known(LOG) if signs_a_log(settings) else ()), *keyring.known(WRITER)]


def enroll(settings: Settings, key: PublicKey, name: str = "") -> None:
    if all(known.id != key.id for known in all_keys(settings)):
        _announce(settings, "key_enrolled", role=WRITER, key=key.id, public=str(key), name=name)
    Keyring(settings.home).enroll(key, name)


def rotate(settings: Settings, role: Role) -> PublicKey:
    """The outgoing log key signs the notice, and so vouches for its successor."""
    if role == LOG and not signs_a_log(settings):
        raise InputError("this home signs no log; rotate the log key in the workers' home")
    keyring = Keyring(settings.home)
    old, new = keyring.signing_key(role), keyring.next_key(role)
    _announce(settings, "key_rotated", role=role, retired=old.id, key=new.id, public=str(new))
    keyring.rotate(role)
    return new


def revoke(store: "Store", key_id: str, reason: str = "") -> KnownKey:
    """What the key signed stays valid as far as the log now reaches. If interrupted, call it again."""
    from execproof.streams.logged import log_and_wait
    from execproof.streams.pipeline import REFRESH_SECONDS

    settings, keyring = store.settings, Keyring(store.settings.home)
    key = next((key for key in all_keys(settings) if key.id == key_id.strip().lower()), None)
    if key is None:
        raise InputError(f"there is no key {key_id!r}; see: execproof keys list")
    if key.id == keyring.signing_key(key.role).id:
        raise InputError(f"this home signs with key {key.id}; first run: execproof keys rotate {key.role}")
    if key.until is not None:
        return key
    keyring.save(key := replace(key, revoked=key.revoked or datetime.now(UTC)))
    if settings.kafka:
        time.sleep(2 * REFRESH_SECONDS)
    _wait_for_seals(store, key)
    notice = _notice("key_revoked", role=key.role, key=key.id, reason=reason)
    keyring.save(key := replace(key, until=log_and_wait(store, notice)))
    return key


def _wait_for_seals(store: "Store", key: KnownKey) -> None:
    """Runs that workers accepted before the revocation must be sealed before it too."""
    from execproof.streams.access import StoreAccess
    from execproof.streams.logged import GRACE_SECONDS, wait_until

    with StoreAccess.shared(store.settings) as access:
        access.catch_up()
    signed = store.select(
        "SELECT trace_id, max(seq) FROM event_rows WHERE key_id = {key:String}"
        " AND trace_id NOT IN (SELECT trace_id FROM trace_rows FINAL WHERE events = seal.1) GROUP BY 1",
        key=key.id,
    )
    last = {row[0]: row[1] for row in signed}

    def sealed() -> bool:
        return sum(trace.sealed > last[trace.trace_id] for trace in store.traces_by_id(last)) == len(last)

    if not wait_until(sealed, store.settings.idle_seconds + GRACE_SECONDS):
        raise Unavailable(
            f"workers now refuse key {key.id}, but one of its traces is still open; run this again later"
        )


def _notice(act: str, **facts: str) -> Notice:
    return Notice(act, {name: value for name, value in facts.items() if value}, time.time_ns() // 1000)


def _announce(settings: Settings, act: str, **facts: str) -> None:
    if signs_a_log(settings):
        from execproof.streams.access import StoreAccess

        with StoreAccess.shared(settings) as access:
            access.log(_notice(act, **facts))
