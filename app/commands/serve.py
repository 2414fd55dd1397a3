"""`execproof serve`."""

import sys
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

import click

from execproof.commands import options
from execproof.schemas.errors import InputError, Unavailable

DEFAULT_PORT = 8400
STOP_SECONDS = 5
_EVERY_ADDRESS = ("0.0.0.0", "::", "")


@click.command()
@options.listening(DEFAULT_PORT)
@click.option("--url", metavar="URL", help="Where people reach it, if through a proxy or by another name.")
@click.option(
    "--policies", type=options.PATH, help="The file or folder to edit. Default: the setting `policies`."
)
@click.option("--link/--no-link", default=True, help="Print a sign-in link with every role.")
def serve(
    port: int,
    host: str,
    url: str | None,
    policies: Path | None,
    link: bool,
    tls_cert: Path | None,
    tls_key: Path | None,
) -> None:
    """Serve the dashboard, and print its sign-in link.

    Without Kafka it also stores, seals and anchors events as they arrive. Other commands still work.

    \b
    Example: execproof serve --port 8400 --policies shop.yaml
    """
    import threading

    import clickhouse_connect  # noqa: F401  first, so that a base install is told of `server`, not `gateway`

    from execproof.audit.dashboard.server import build_app
    from execproof.audit.dashboard.sessions import Sessions
    from execproof.commands.listener import listen, make_server, url_of, warn_if_unencrypted
    from execproof.commands.services import embedded_services
    from execproof.commands.signals import stop_on_signal
    from execproof.commands.terminal import current_store
    from execproof.schemas.settings import load_settings
    from execproof.streams.access import StoreAccess

    settings = load_settings()
    edited = policies.absolute() if policies else settings.policies
    if edited:
        edited.stat()
    sessions, stop = Sessions(settings.home, link), stop_on_signal()
    with listen(host, port) as listener, StoreAccess.shared(settings) as access:
        address = _address(url or url_of("localhost" if host in _EVERY_ADDRESS else host, listener, tls_cert))
        warn_if_unencrypted(host, address.geturl())
        server = make_server(build_app(access, sessions, address, edited), STOP_SECONDS, tls_cert, tls_key)
        with current_store(settings):
            pass  # the first page is up to date, and a store that cannot be opened stops the command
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


def _address(url: str) -> SplitResult:
    try:
        address = urlsplit(url.rstrip("/"))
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
