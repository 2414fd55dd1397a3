"""State on a Redis or Valkey server, shared by a fleet. Each change is one Lua script."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from execproof.policies.state.base import Change, Reading, Replaced, State, without
from execproof.schemas.errors import InputError, Unavailable

VERSION = 1
TIMEOUT_SECONDS = 2

# KEYS: the counter's hash, its times, and the store's identity.
# ARGV: the action's field, the start of a rolling window, and the identity that the key was made with.
_READ = """
if redis.call('GET', KEYS[3]) ~= ARGV[3] then return false end
local found = redis.call('HMGET', KEYS[1], 'ordinal', 'total', ARGV[1])
if ARGV[2] ~= '' then
  for _, action in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', ARGV[2])) do
    found[#found + 1] = redis.call('HGET', KEYS[1], action)
  end
end
return found
"""
# Each change has three KEYS (hash, times, owner's set) and six ARGV, after the action and the time.
# The store's identity comes last in both.
_COMMIT = """#!lua
local action, now, last = ARGV[1], ARGV[2], (#KEYS - 1) / 3 - 1
if redis.call('GET', KEYS[#KEYS]) ~= ARGV[#ARGV] then return 0 end
for i = 0, last do
  local ordinal, before, _, _, since = unpack(ARGV, 6 * i + 3, 6 * i + 7)
  local found = redis.call('HMGET', KEYS[3 * i + 1], 'ordinal', 'total')
  if (found[1] or '0') ~= ordinal or (since == '' and (found[2] or '0') ~= before) then return 0 end
end
for i = 0, last do
  local hash, times, owner = unpack(KEYS, 3 * i + 1, 3 * i + 3)
  local total, entry, since, keep = unpack(ARGV, 6 * i + 5, 6 * i + 8)
  if total ~= '' then
    redis.call('HINCRBY', hash, 'ordinal', 1)
    redis.call('HSET', hash, 'total', total)
    if since ~= '' then
      for _, lapsed in ipairs(redis.call('ZRANGEBYSCORE', times, '-inf', since)) do
        redis.call('HDEL', hash, lapsed)
      end
      redis.call('ZREMRANGEBYSCORE', times, '-inf', since)
      redis.call('ZADD', times, now, action)
    end
    if entry == '' then
      redis.call('HDEL', hash, action)
      redis.call('ZREM', times, action)
    else
      redis.call('HSET', hash, action, entry)
      redis.call('PEXPIRE', hash, keep)
      redis.call('PEXPIRE', times, keep)
      if owner ~= hash then
        local clock = redis.call('TIME')[1] * 1000
        redis.call('ZREMRANGEBYSCORE', owner, '-inf', clock - 60000)
        redis.call('ZADD', owner, clock + keep, hash)
        if redis.call('PTTL', owner) < tonumber(keep) then redis.call('PEXPIRE', owner, keep) end
      end
    end
  end
end
return 1
"""
# KEYS: the approval and the index of approvals. ARGV: old, new, owner, expiry in milliseconds.
_SWAP = """#!lua
if (redis.call('HGET', KEYS[1], 'value') or '') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], 'value', ARGV[2], 'owner', ARGV[3])
redis.call('PEXPIREAT', KEYS[1], ARGV[4])
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', redis.call('TIME')[1] * 1000)
redis.call('ZADD', KEYS[2], ARGV[4], KEYS[1])
return 1
"""


class RedisState(State):
    remote = True

    def __init__(self, url: str, prefix: str = "execproof") -> None:
        try:
            self._client: Any = redis.Redis.from_url(
                url.replace("valkey", "redis", 1) if url.startswith("valkey") else url,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
                # Once more, for a pooled connection that the server has closed. A commit that is
                # repeated fails its ordinal check, and the engine then finds its own addition.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
        except ValueError:
            raise InputError("the state setting is not a valid Redis address: redis://host:6379/0") from None
        self._prefix = f"{prefix}:"
        self._identity_key, self._identity = f"{prefix}:identity", b""
        self._read, self._commit, self._swap = map(self._client.register_script, (_READ, _COMMIT, _SWAP))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            raise Unavailable(f"the state store cannot be used: {error}") from None

    def secret(self) -> bytes:
        """An emptied server gets a new one: under the old keys, its totals would contradict the evidence."""
        if not (secret := self._secret):
            offered = f"{VERSION}:{os.urandom(32).hex()}".encode()
            with self._reaching():
                identity = self._client.set(self._identity_key, offered, nx=True, get=True) or offered
            version, _, text = identity.decode().partition(":")
            if version != str(VERSION):
                raise Unavailable(
                    f"the state store has format version {version}; this release reads {VERSION}"
                )
            secret = bytes.fromhex(text)
            self._identity, self._secret = identity, secret
        return secret

    def _keys(self, key: str) -> list[str]:
        return [f"{self._prefix}counter:{key}", f"{self._prefix}counter:{key}:times"]

    def read(self, key: str, action_id: str = "", since: int | None = None) -> Reading:
        self.secret()  # the key may come from another process, as when a hook gives an addition back
        with self._reaching():
            values = [f"+{action_id}", "" if since is None else since, self._identity]
            found = self._read([*self._keys(key), self._identity_key], values)
        if not found:
            self._secret = b""
            raise Replaced("the state store was emptied, so its totals begin again")
        ordinal, total, earlier, *lapsed = (item.decode() if item else "" for item in found)
        return Reading(int(ordinal), without(total, lapsed), earlier) if ordinal else Reading()

    def commit(self, changes: Sequence[Change], action_id: str, now: int) -> bool:
        keys: list[str] = []
        values: list[str | int] = [f"+{action_id}", now]
        for change in changes:
            own = self._keys(change.key)
            keys += [*own, f"{self._prefix}owner:{change.owner}" if change.owner else own[0]]
            since, keep = "" if change.since is None else change.since, (change.expires - now) // 1000
            values += [change.ordinal, change.before, change.total, change.entry, since, keep]
        with self._reaching():
            return bool(self._commit([*keys, self._identity_key], [*values, self._identity]))

    def approval(self, approval_id: str) -> bytes | None:
        with self._reaching():
            self._secret = b""  # asked again when next needed, so that all agree on an approval's hashes
            value: bytes | None = self._client.hget(f"{self._prefix}approval:{approval_id}", "value")
        return value

    def _each_approval(self, field: str) -> dict[bytes, bytes | None]:
        names = self._client.zrange(f"{self._prefix}approvals", 0, -1)
        batch = self._client.pipeline(transaction=False)
        for name in names:
            batch.hget(name, field)
        return dict(zip(names, batch.execute(), strict=True))

    def approvals(self) -> list[bytes]:
        with self._reaching():
            return [value for value in self._each_approval("value").values() if value]

    def swap_approval(
        self, approval_id: str, old: bytes | None, new: bytes, owner: str, expires: int
    ) -> bool:
        keys = [f"{self._prefix}approval:{approval_id}", f"{self._prefix}approvals"]
        with self._reaching():
            return bool(self._swap(keys, [old or b"", new, owner, expires // 1000]))

    def forget(self, user_id: str) -> int:
        if not user_id:
            return 0
        self._secret = b""
        owner = self.owner(user_id)
        index = f"{self._prefix}owner:{owner}"
        with self._reaching():
            counters = self._client.zrange(index, 0, -1)
            approvals = [name for name, of in self._each_approval("owner").items() if of == owner.encode()]
            batch = self._client.pipeline()
            batch.delete(index, *[name + b":times" for name in counters])
            for name in (*counters, *approvals):
                batch.delete(name)
            return sum(batch.execute()[1:])

    def close(self) -> None:
        self._client.close()
