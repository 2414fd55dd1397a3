"""The limits that the gateway and the dashboard put on a request that is still arriving."""

import asyncio
import socket
from contextlib import suppress

import httpx
import pytest
from dashboard_site import site_in
from services.gateway import running_gateway, serving
from starlette.requests import Request
from starlette.responses import Response

from execproof.commands import listener

UNFINISHED = b"GET /healthz HTTP/1.1\r\nHost: l"


@pytest.fixture(params=["gateway", "dashboard"])
def door(request, guard, tmp_path, monkeypatch):
    """A server's URL, a path that takes a body, and the headers that admit a client."""
    for limit in "HEADER_SECONDS", "BODY_SECONDS":
        monkeypatch.setattr(listener, limit, 600)
    if request.param == "gateway":
        with running_gateway(guard) as gateway:
            yield gateway.url, "/v1/calls", f"Bearer {gateway.token('bot')}"
    else:
        with site_in(tmp_path) as site, serving(site.app) as url:
            yield url, "/signin", ""


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), 20)


def is_closed(connection):
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def test_a_request_that_never_ends_is_cut_off(door, monkeypatch, caplog):
    url, path, token = door
    half = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {token}\r\nContent-Length: 9\r\n\r\n1"
    for limit, value, sent in [
        ("HEADER_SECONDS", 0.05, b""),
        ("HEADER_SECONDS", 0.05, UNFINISHED),
        ("MAX_HEADER_BYTES", 500, UNFINISHED + b"l" * 500),
        ("BODY_SECONDS", 0.05, half.encode()),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(listener, limit, value)
            with connect(url) as slow:
                slow.sendall(sent)
                assert is_closed(slow), limit
    monkeypatch.setattr(listener, "MAX_WAITING", 1)
    with connect(url) as oldest, connect(url):
        assert is_closed(oldest)
    assert not caplog.records


def test_a_whole_request_may_be_large_and_its_answer_slow(monkeypatch):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            size = len(await request.body())
            await asyncio.sleep(1.2)
            await Response(str(size))(scope, receive, send)

    monkeypatch.setattr(listener, "BODY_SECONDS", 1)
    with serving(app) as url:
        assert httpx.post(url, content=b"x" * 10**6, verify=False).text == "1000000"
