"""Signing in and out. The page is whole in itself, because everything else needs credentials."""

import re
from base64 import b64encode
from functools import cache
from hashlib import sha256
from pathlib import Path
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Template

from execproof.audit.dashboard.context import Reply
from execproof.audit.dashboard.sessions import SESSION_SECONDS, Sessions

STATIC = Path(__file__).parent / "static"
_OWN_PAGE = re.compile(r"/(?:[a-z][\w/]*)?(?:\?[!-~]*)?", re.ASCII)

router = APIRouter()


def cookie_name(request: Request) -> str:
    """Browsers share a host's cookies among its ports, so two dashboards need two names."""
    return f"execproof_{request.app.state.url.port or 0}"


@cache
def _page() -> tuple[Template, str, str]:
    style = "".join(
        (STATIC / "css" / f"{name}.css").read_text("utf-8") for name in ("tokens", "base", "signin")
    )
    template = (Path(__file__).parent / "templates" / "signin.html").read_text("utf-8")
    return Template(template, autoescape=True), style, b64encode(sha256(style.encode()).digest()).decode()


def signin_page(then: str, status: int, problem: str = "") -> Response:
    template, style, digest = _page()
    policy = (
        f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:;"
        " base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    )
    page = template.render(style=style, then=then, problem=problem)
    return HTMLResponse(page, status, {"Content-Security-Policy": policy})


def _enter(request: Request, secret: str, then: str) -> Response:
    cookie = request.app.state.sessions.open(secret)
    if cookie is None:
        return signin_page(then, 401, "That token is unknown, revoked or expired, or belongs to an agent.")
    response = RedirectResponse(then if _OWN_PAGE.fullmatch(then) else "/", 303)
    secure = request.app.state.url.scheme == "https"
    # Lax lets a link in a chat message open signed in. Answering and saving are never a GET.
    response.set_cookie(
        cookie_name(request), cookie, SESSION_SECONDS, httponly=True, samesite="lax", secure=secure
    )
    return response


@router.get("/signin")
def follow_link(request: Request, token: str = "") -> Response:
    """Only the link's own secret may travel in a URL: it dies with the process."""
    sessions: Sessions = request.app.state.sessions
    if not token:
        return signin_page("/", 200)
    if not sessions.is_link(token):
        return signin_page(
            "/", 401, "That link is no longer valid. Each start of the server prints a new one."
        )
    return _enter(request, token, "/")


@router.post("/signin")
async def submit_token(request: Request) -> Response:
    form = dict(parse_qsl((await request.body()).decode(errors="replace")))
    return _enter(request, form.get("token", "").strip().rpartition("token=")[2], form.get("then", "/"))


@router.get("/api/session")
def session(request: Request) -> Response:
    return Reply(request.state.person)


@router.delete("/api/session")
def sign_out(request: Request) -> Response:
    request.app.state.sessions.close(request.cookies.get(cookie_name(request), ""))
    response = Reply({})
    response.delete_cookie(cookie_name(request))
    return response
