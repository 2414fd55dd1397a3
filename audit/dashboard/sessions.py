"""Who is asking: a token's holder, or a browser that signed in with one."""

import getpass
import hmac
import secrets
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from execproof.schemas.tokens import AGENT, APPROVER, EDITOR, VIEWER, Token, Tokens, digest_of, new_secret

SESSION_SECONDS = 12 * 3600
SESSIONS_A_TOKEN = 100  # past it, the token's oldest session ends


@dataclass(frozen=True)
class Person:
    name: str
    roles: tuple[str, ...]
    csrf: str = ""  # empty for a bearer token, which no browser sends by itself


@dataclass(frozen=True)
class _Session:
    token_digest: str
    csrf: str
    ends: float


class Sessions:
    """Kept in memory, so a restart signs everyone out. Each request checks its session's token again."""

    def __init__(self, home: Path, with_link: bool) -> None:
        self.link_secret = new_secret() if with_link else None
        self._owner = None
        if self.link_secret:
            self._owner = Token(_login_name(), (VIEWER, APPROVER, EDITOR), digest_of(self.link_secret), 0)
        self._tokens = Tokens(home)
        self._sessions: dict[str, _Session] = {}  # by the digest of the cookie, oldest first
        self._lock = threading.Lock()

    def is_link(self, secret: str) -> bool:
        return self._owner is not None and self._token(digest_of(secret)) is self._owner

    def bearer(self, secret: str) -> Person | None:
        token = self._token(digest_of(secret))
        return Person(token.name, token.roles) if token else None

    def open(self, secret: str) -> str | None:
        """The cookie of a new session, if the secret gives access."""
        token = self._token(digest_of(secret))
        if token is None:
            return None
        cookie, now = secrets.token_urlsafe(32), time.time()
        with self._lock:
            live = {key: session for key, session in self._sessions.items() if session.ends > now}
            own = [key for key, session in live.items() if session.token_digest == token.digest]
            if len(own) >= SESSIONS_A_TOKEN:
                del live[own[0]]
            live[digest_of(cookie)] = _Session(token.digest, secrets.token_urlsafe(32), now + SESSION_SECONDS)
            self._sessions = live
        return cookie

    def resume(self, cookie: str) -> Person | None:
        session = self._sessions.get(digest_of(cookie))
        if session is None or session.ends <= time.time():
            return None
        token = self._token(session.token_digest)
        return Person(token.name, token.roles, session.csrf) if token else None

    def close(self, cookie: str) -> None:
        with self._lock:
            self._sessions.pop(digest_of(cookie), None)

    def _token(self, digest: str) -> Token | None:
        if self._owner and hmac.compare_digest(digest, self._owner.digest):
            return self._owner
        token = self._tokens.by_digest(digest)
        return token if token and AGENT not in token.roles else None


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a user id that has no name
        return "owner"
