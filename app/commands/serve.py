"""`execproof serve`."""

import socket
import sys
from pathlib import Path
from typing import Annotated
from urllib.parse import SplitResult, urlsplit

import typer

from execproof.schemas.errors import InputError, Unavailable

DEFAULT_PORT = 8400
_EVERY_ADDRESS = ("0.0.0.0", "::", "")


def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = DEFAULT_PORT,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    url: Annotated[
        str | None, typer.Option(help="Where people reach it, if through a proxy or by another name.")
    ] = None,
    policies: Annotated[
        Path | None, typer.Option(help="The file or folder to edit. Default: the setting `policies`.")
    ] = None,
    link: Annotated[bool, typer.Option(help="Print a sign-in link with every role.")] = True,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain, to serve HTTPS.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key, if in another file.")] = None,
) -> None:
    """Serve the dashboard, and print its sign-in link.

    Without Kafka it also stores, seals and anchors events as they arrive. Other commands still work.

    Example: execproof serve --port 8400 --policies shop.yaml
    """
    import threading

    import uvicorn

    from execproof.audit.dashboard.gate import LOOPBACK
    from execproof.audit.dashboard.server import build_app
    from execproof.audit.dashboard.sessions import Sessions
    from execproof.commands.services import embedded_services
    from execproof.commands.signals import stop_on_signal
    from execproof.commands.terminal import current_store
    from execproof.schemas.settings import load_settings
    from execproof.streams.access import StoreAccess

    settings = load_settings()
    edited = policies.absolute() if policies else settings.policies
    for file in filter(None, (edited, tls_cert, tls_key)):
        file.stat()
    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert")
    sessions, stop = Sessions(settings.home, link), stop_on_signal()
    with _listen(host, port) as listener, StoreAccess.shared(settings) as access:
        address = _address(url, host, listener.getsockname()[1], tls_cert is not None)
        if host not in LOOPBACK and address.scheme == "http":
            print(
                "execproof: tokens cross the network unencrypted; see --tls-cert and --url", file=sys.stderr
            )
        # No access log, since the link's secret is in its URL.
        config = uvicorn.Config(
            build_app(access, sessions, address, edited),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=5,
            ssl_certfile=tls_cert,
            ssl_keyfile=tls_key,
        )
        try:
            config.load()
        except OSError as error:
            raise InputError(
                f"{tls_cert}: cannot serve HTTPS with this certificate and key: {error}"
            ) from None
        with current_store(settings):
            pass  # the first page is up to date, and a store that cannot be opened stops the command
        server = uvicorn.Server(config)
        # In its own thread uvicorn leaves signals alone, so the services below end in order.
        thread = threading.Thread(target=server.run, args=[[listener]], name="dashboard", daemon=True)
        with embedded_services(access) as follower:
            thread.start()
            secret = f"?token={sessions.link_secret}" if link else ""
            print("The dashboard is running; Ctrl-C stops it. Sign in at:", file=sys.stderr, flush=True)
            print(f"{address.geturl()}/signin{secret}", flush=True)
            while all(each.is_alive() for each in (thread, follower) if each) and not stop.wait(0.2):
                pass
            server.should_exit = True
            thread.join()
    if not stop.is_set():
        raise Unavailable("a thread of the server has ended; see the log")


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}; see --port and --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else small replies wait 40 ms
    return listener


def _address(url: str | None, host: str, port: int, tls: bool) -> SplitResult:
    name = "localhost" if host in _EVERY_ADDRESS else f"[{host}]" if ":" in host else host
    try:
        address = urlsplit((url or f"{'https' if tls else 'http'}://{name}:{port}").rstrip("/"))
        if (
            address.scheme in ("http", "https")
            and address.hostname
            and address.port != 0
            and not any(address[2:])
        ):
            return address
    except ValueError:
        pass
    raise InputError("--url is a scheme and a host with no path, such as https://audit.example.com")
