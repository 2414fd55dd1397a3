"""Named access tokens for the dashboard and the gateway. The home keeps only their hashes."""

import secrets
import time
from collections.abc import Collection
from hashlib import sha256
from pathlib import Path
from typing import Final

import msgspec
from filelock import FileLock

from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json
from execproof.schemas.files import private_folder, write_whole

VERSION: Final = 1
PREFIX: Final = "execproof_"
MAX_NAME: Final = 200

VIEWER: Final = "viewer"  # reads the dashboard
APPROVER: Final = "approver"  # also answers approvals
EDITOR: Final = "editor"  # also saves policies
AGENT: Final = "agent"  # calls the gateway as the agent that the token names; sees no dashboard
ROLES: Final = (VIEWER, APPROVER, EDITOR, AGENT)


class Token(msgspec.Struct, frozen=True):
    name: str
    roles: tuple[str, ...]
    digest: str  # a secret has 256 random bits, so a fast hash is enough
    created: int  # microseconds since 1970
    expires: int = 0  # never, if 0

    @property
    def expired(self) -> bool:
        return 0 < self.expires <= time.time_ns() // 1000


class _Versioned(msgspec.Struct):
    version: int


class _File(_Versioned):
    tokens: list[Token]


def digest_of(secret: str) -> str:
    return sha256(b"execproof/token/v1\0" + secret.encode(errors="replace")).hexdigest()


def new_secret() -> str:
    return PREFIX + secrets.token_hex(32)


class Tokens:
    """Threads may share one. Each lookup sees the file as it is now, so revoking needs no restart."""

    def __init__(self, home: Path) -> None:
        self._path = home / "tokens.json"
        self._cached: tuple[tuple[int, ...], dict[str, Token]] = ((), {})

    def all(self) -> list[Token]:
        """Oldest first, expired ones too."""
        return list(self._by_digest().values())

    def find(self, secret: str) -> Token | None:
        """The token of this secret, unless it is unknown, revoked or expired."""
        return self.by_digest(digest_of(secret))

    def by_digest(self, digest: str) -> Token | None:
        token = self._by_digest().get(digest)
        return None if token is None or token.expired else token

    def create(self, name: str, roles: Collection[str], days: float | None = None) -> str:
        """Returns the secret, which is stored nowhere."""
        name, wanted = name.strip(), {role.strip().lower() for role in roles}
        if not name or not name.isprintable() or len(name) > MAX_NAME:
            raise InputError(f"a token's name is 1 to {MAX_NAME} printable characters")
        if not wanted or wanted - set(ROLES):
            raise InputError(f"a token's role is one of {', '.join(ROLES)}")
        if AGENT in wanted and len(wanted) > 1:
            raise InputError("an agent's token can have no other role, or it could approve its own calls")
        if days is not None and not 0 < days <= 36500:
            raise InputError("a token lasts more than 0 and at most 36500 days")
        secret, now = new_secret(), time.time_ns() // 1000
        expires = now + max(1, int(days * 86_400e6)) if days else 0
        token = Token(name, tuple(role for role in ROLES if role in wanted), digest_of(secret), now, expires)
        with self._locked():
            if taken := self._named(name):
                raise InputError(f"there is already a token named {taken.name!r}; revoke it first")
            self._write([*self.all(), token])
        return secret

    def revoke(self, name: str) -> Token:
        with self._locked():
            token = self._named(name.strip())
            if token is None:
                raise InputError(f"there is no token named {name!r}; see: execproof tokens list")
            self._write([other for other in self.all() if other != token])
        return token

    def _named(self, name: str) -> Token | None:
        return next((token for token in self.all() if token.name.casefold() == name.casefold()), None)

    def _locked(self) -> FileLock:
        return FileLock(private_folder(self._path.parent) / "tokens.lock", mode=0o600)

    def _write(self, tokens: list[Token]) -> None:
        write_whole(self._path, to_json(_File(VERSION, tokens)))

    def _by_digest(self) -> dict[str, Token]:
        try:
            file = self._path.stat()
        except FileNotFoundError:
            return {}
        stamp, cached = (file.st_ino, file.st_ctime_ns, file.st_size), self._cached
        if stamp != cached[0]:
            self._cached = cached = stamp, {token.digest: token for token in self._read()}
        return cached[1]

    def _read(self) -> list[Token]:
        text = self._path.read_bytes()
        try:
            if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
                raise InputError(f"{self._path} has version {version}, which this release cannot read")
            return msgspec.json.decode(text, type=_File).tokens
        except msgspec.DecodeError as error:
            raise InputError(f"{self._path} is damaged: {error}") from None
