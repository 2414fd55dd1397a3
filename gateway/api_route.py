"""What every route of the HTTP API does: it reads JSON strictly, and answers a retry as it did before."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from hashlib import sha256
from typing import Any, Final

from cachetools import TTLCache
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from execproof.gateway import strictjson
from execproof.gateway.gate import (
    TRACE_HEADER,
    body_of,
    client_of,
    media_type,
    refused,
)
from execproof.gateway.limits import MAX_REMEMBERED, Refusal
from execproof.producers.refusals import Denied

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

MAX_KEY_CHARS: Final = 200
RETRYABLE = {
    "parameters": [
        {
            "name": "Idempotency-Key",
            "in": "header",
            "description": "The same request again under this key gets the first answer, and adds nothing.",
            "schema": {"type": "string", "maxLength": MAX_KEY_CHARS},
        }
    ]
}


class Retries:
    """Answers by Idempotency-Key. A retry that overtakes the first attempt waits for its answer."""

    def __init__(self, seconds: float) -> None:
        self._answers: defaultdict[str, TTLCache[tuple[str, str], tuple[bytes, asyncio.Task[Response]]]]
        self._answers = defaultdict(lambda: TTLCache(MAX_REMEMBERED, seconds))

    async def answer(self, key: str, request: Request, handle: Handler) -> Response:
        if len(key) > MAX_KEY_CHARS:
            raise Refusal(400, f"an Idempotency-Key is limited to {MAX_KEY_CHARS} characters")
        client = client_of(request)
        answers, slot = self._answers[client.agent], (client.trace_id, key)
        named = request.headers.get(TRACE_HEADER, "").encode()
        asked = sha256(b" ".join((request.scope["raw_path"], named, body_of(request)))).digest()
        known = answers.get(slot)
        if known is None:
            known = answers[slot] = asked, asyncio.create_task(handle(request))
        elif known[0] != asked:
            raise Refusal(409, "this Idempotency-Key was used for another request")
        try:
            return await asyncio.shield(known[1])
        except Exception:  # nothing was decided, so a retry may try again
            answers.pop(slot, None)
            raise


class _StrictRequest(Request):
    async def json(self) -> Any:
        return self.scope["execproof.json"]


class StrictRoute(APIRoute):
    def get_route_handler(self) -> Handler:
        validate_and_run = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await validate_and_run(_StrictRequest(request.scope, request.receive))
            except Denied as denied:
                return refused(denied)
            except RequestValidationError as error:
                first = error.errors()[0]
                raise Refusal(400, f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}") from None

        async def handle_once(request: Request) -> Response:
            if body := body_of(request):
                if media_type(request.headers) != "application/json":
                    raise Refusal(415, "send the body with Content-Type: application/json")
                request.scope["execproof.json"] = strictjson.parse(body)
            key = request.headers.get("idempotency-key")
            if key and request.method == "POST":
                retries: Retries = request.app.state.retries
                return await retries.answer(key, request, handle)
            return await handle(request)

        return handle_once
