"""Envoy's external authorization over HTTP. Only status 200 lets a request through.

The check has the request's own method, host and body, and its path behind a prefix of ours.
"""

import re
from typing import Any, Final
from urllib.parse import parse_qs, unquote

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from execproof.gateway import strictjson
from execproof.gateway.desk import Client, Desk
from execproof.gateway.gate import ENVOY, TOKEN_HEADER, TRACE_HEADER, body_of, client_of, desk_of, media_type
from execproof.gateway.limits import Refusal
from execproof.policies.step import RESULT_STAGE
from execproof.schemas.errors import InputError

METHODS: Final = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
APPROVAL_HEADER: Final = "execproof-approval"
# Each makes a server read the request as another one than was judged.
_REWRITING: Final = ("content-encoding", "x-http-method", "x-http-method-override", "x-method-override")
_HOST: Final = re.compile(r"(?P<name>[a-z0-9._-]+|\[[0-9a-f:.]+\])(:\d{1,5})?")
_AMBIGUOUS_PATH: Final = re.compile(r"//|/\.\.?(/|$)|[\\;\x00-\x1f]|%[0-9a-fA-F]{2}")
_MAX_FIELDS: Final = 10_000


async def check(request: Request) -> Response:
    headers = request.headers
    if headers.get("x-envoy-auth-partial-body", "false") != "false":
        raise Refusal(413, "Envoy sent only part of the body; turn allow_partial_message off")
    if found := next((name for name in _REWRITING if name in headers), None):
        raise InputError(f"a request with the header {found} cannot be judged")
    tool, params = _call_of(request)
    size = len(body_of(request)) + len(request.scope["raw_path"]) + len(request.scope["query_string"])
    desk = desk_of(request)
    await desk.run(client_of(request), size, _decide, desk, headers, tool, params)
    ours = ",".join((TOKEN_HEADER, TRACE_HEADER, APPROVAL_HEADER))
    return Response(headers={"x-envoy-auth-headers-to-remove": ours})


def _decide(client: Client, desk: Desk, headers: Headers, tool: str, params: dict[str, Any]) -> None:
    engine = desk.guard.engine()
    if engine and engine.policies.plan(RESULT_STAGE, tool).inline and not desk.options.envoy_skips_results:
        raise Refusal(
            403,
            f"a policy judges the results of {tool}, which Envoy never shows the gateway. "
            "Narrow that policy's target, or start the gateway with --envoy-skips-results",
        )
    trace = desk.trace_at(client, headers.get(TRACE_HEADER), ENVOY)
    desk.decide(
        client, trace, tool, params, headers.get("x-request-id"), headers.get(APPROVAL_HEADER)
    ).release()


def _call_of(request: Request) -> tuple[str, dict[str, Any]]:
    try:
        mode, _, rest = request.scope["raw_path"].decode("ascii").removeprefix(ENVOY).partition("/")
        sent, query = "/" + rest, request.scope["query_string"].decode("ascii")
        path = unquote(sent, errors="strict")
        fields, body = _fields(query), _body(request.headers, body_of(request))
    except UnicodeError:
        raise InputError("the request's path, query or form is not percent-encoded UTF-8") from None
    if _AMBIGUOUS_PATH.search(path) or path.count("/") != sent.count("/"):
        raise InputError("servers read this path in different ways, so it cannot be judged")
    if mode == "tools":
        if request.method != "POST" or query or not isinstance(body, dict) or path.count("/") > 1:
            raise InputError("a tool is called as POST /NAME with a JSON object, and with no query")
        return path[1:], body
    host = _HOST.fullmatch(request.headers.get("host", "").lower())
    if mode != "http" or not host:
        raise InputError(f"a check needs a valid Host, and the path_prefix {ENVOY}http or {ENVOY}tools")
    url = f"http://{host[0]}{sent}{'?' if query else ''}{query}"
    params = {"url": url, "host": host["name"].rstrip("."), "path": path, "query": fields, "body": body}
    return f"http_{request.method.lower()}", params


def _fields(text: str) -> dict[str, list[str]]:
    """Always lists: servers disagree on which of a repeated name counts."""
    if text.count("&") >= _MAX_FIELDS:
        raise InputError(f"a query or form is limited to {_MAX_FIELDS:,} fields")
    return parse_qs(text, keep_blank_values=True, errors="strict")


def _body(headers: Headers, body: bytes) -> Any:
    kind = media_type(headers)
    if not body:
        return None
    if re.search(r"charset\s*=\s*(?!\"?(utf-8|us-ascii)\b)", headers.get("content-type", ""), re.I):
        raise InputError("a body in another charset than UTF-8 cannot be judged")
    if kind == "application/json" or kind.endswith("+json"):
        return strictjson.parse(body)
    return _fields(body.decode()) if kind == "application/x-www-form-urlencoded" else body
