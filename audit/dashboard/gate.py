"""The checks that stand before every route, so that a new route is closed until it says otherwise."""

import hmac
from urllib.parse import SplitResult

from fastapi import Request, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from execproof.audit.dashboard.context import Reply
from execproof.audit.dashboard.sessions import Person, Sessions
from execproof.audit.dashboard.signin import cookie_name, signin_page
from execproof.schemas.errors import InputError
from execproof.schemas.headers import LOOPBACK, bearer_secret, host_name

PUBLIC = ("/health", "/signin")
MAX_BODY_BYTES = 9 << 20  # a policy file of 4 MiB, escaped as JSON
MAX_SIGNIN_BYTES = 16 << 10

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " base-uri 'none'; form-action 'self'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def refusal(status: int, message: str) -> Response:
    return Reply({"error": message}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


class Gate:
    def __init__(self, app: ASGIApp, sessions: Sessions, url: SplitResult) -> None:
        """`url` is where people reach the dashboard. Any other host name but loopback's is refused."""
        self._app, self._sessions = app, sessions
        self._hosts = {*LOOPBACK, url.hostname}
        self._origin = f"{url.scheme}://{url.netloc}".lower()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            refused = self._refuse(Request(scope))
        except InputError:
            refused = refusal(503, "the tokens cannot be read; run: execproof tokens list")
        await (refused or self._app)(scope, receive, send_with_headers)

    def _refuse(self, request: Request) -> Response | None:
        path, headers = request.scope["path"], request.headers
        changes = request.method not in ("GET", "HEAD")
        host = headers.get("host", "").lower()
        # A probe comes by the container's address, and learns nothing.
        if path != "/health" and host_name(host) not in self._hosts:
            return refusal(400, "unknown host name; give the dashboard's address with: serve --url")
        if changes and headers.get("origin") not in (None, self._origin, f"http://{host}", f"https://{host}"):
            return refusal(403, "the request comes from another site")
        if path not in PUBLIC:
            request.state.person = person = self._identify(request)
            if person is None and (changes or path.startswith(("/api/", "/static/"))):
                return refusal(401, "sign in, or send the header 'Authorization: Bearer TOKEN'")
            if person is None:
                return signin_page(f"{path}?{request.url.query}".rstrip("?"), 401)
            proof = headers.get("x-csrf-token", "").encode()
            if changes and person.csrf and not hmac.compare_digest(proof, person.csrf.encode()):
                return refusal(403, "the header X-CSRF-Token is missing or stale; reload the page")
        if "transfer-encoding" in headers:
            return refusal(411, "send the body with a Content-Length")
        limit = MAX_SIGNIN_BYTES if path in PUBLIC else MAX_BODY_BYTES
        if int(headers.get("content-length", 0)) > limit:
            return refusal(413, f"the body is over the limit of {limit:,} bytes")
        return None

    def _identify(self, request: Request) -> Person | None:
        if (secret := bearer_secret(request.headers.get("authorization", ""))) is not None:
            return self._sessions.bearer(secret)
        return self._sessions.resume(request.cookies.get(cookie_name(request), ""))
