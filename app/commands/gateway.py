import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from execproof.commands import options
from execproof.commands.guarding import chosen_guard
from execproof.schemas.errors import InputError

if TYPE_CHECKING:
    from execproof.gateway.limits import Upstream


_seconds_option = click.option(
    "--call-seconds",
    type=click.FloatRange(min=1),
    metavar="SECONDS",
    default=600,
    help="A call with no result for this long is closed.",
)


def _upstreams(named: tuple[str, ...]) -> dict[str, "Upstream"]:
    from execproof.gateway.limits import Upstream

    found = {}
    for text in named:
        name, _, url = text.partition("=")
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or not re.fullmatch(r"https?://[^/\s]\S*", url):
            raise InputError("--mcp takes NAME=URL, such as shop=http://127.0.0.1:8000/mcp")
        variable = f"EXECPROOF_MCP_{name.upper().replace('-', '_')}_TOKEN"
        if urlsplit(url).username is not None:
            raise InputError(f"--mcp {name}: the address holds a credential; put a token in {variable}")
        if name in found:
            raise InputError(f"--mcp {name} is given twice")
        found[name] = Upstream(url, os.environ.get(variable, "").strip())
    return found


@click.group(
    "gateway", cls=options.Commands, invoke_without_command=True, subcommand_metavar="[COMMAND [ARGS]...]"
)
@options.policies
@options.policy_set
@options.record_only
@options.listening(8788)
@click.option(
    "--allow-host", metavar="NAME", multiple=True, help="A name by which clients reach the gateway."
)
@click.option("--trust", metavar="AGENT", multiple=True, help="May state a trace's user, context and id.")
@click.option("--mcp", metavar="NAME=URL", multiple=True, help="An MCP server, served at /mcp/NAME.")
@click.option(
    "--rate", type=click.FloatRange(min=1), metavar="N", default=500, help="Requests a second for each agent."
)
@_seconds_option
@click.option(
    "--trace-seconds",
    type=click.FloatRange(min=1),
    metavar="SECONDS",
    default=900,
    help="A trace idle for this long is closed.",
)
@click.option("--envoy-skips-results", is_flag=True, help="Let Envoy pass calls that have result policies.")
@click.pass_context
def app(
    invocation: click.Context,
    policies: Path | None,
    policy_set: str | None,
    record_only: bool,
    port: int,
    host: str,
    allow_host: tuple[str, ...],
    trust: tuple[str, ...],
    mcp: tuple[str, ...],
    rate: float,
    call_seconds: float,
    trace_seconds: float,
    envoy_skips_results: bool,
    tls_cert: Path | None,
    tls_key: Path | None,
) -> None:
    """Guard agents in any language: an HTTP API, an MCP proxy, Envoy's ext_authz and an OTLP receiver.

    \b
    Example: execproof gateway --policies shop.yaml --mcp shop=http://127.0.0.1:8000/mcp
    """
    if invocation.invoked_subcommand:
        if policies or policy_set or record_only:
            raise InputError(f"give the options after `{invocation.invoked_subcommand}`, not before it")
        return
    from execproof.commands.listener import listen, make_server, url_of, warn_if_unencrypted
    from execproof.gateway.limits import Options
    from execproof.gateway.server import STOP_SECONDS, make_app
    from execproof.schemas.tokens import AGENT, Tokens

    hosts = frozenset([*allow_host, host])
    servers, trusted = _upstreams(mcp), frozenset(trust)
    limits = Options(trusted, hosts, servers, rate, call_seconds, trace_seconds, envoy_skips_results)
    guard = chosen_guard(policies, record_only, policy_set=policy_set, agent="gateway")
    server = make_server(make_app(guard, limits), STOP_SECONDS, tls_cert, tls_key)
    listener = listen(host, port)
    url = url_of(host, listener, tls_cert)
    agents = {token.name for token in Tokens(guard.settings.home).all() if AGENT in token.roles}
    for name in sorted(trusted - agents) or ([] if agents else ["NAME"]):
        print(f"A token is missing. Make it: execproof tokens create {name} --role agent", file=sys.stderr)
    warn_if_unencrypted(host, url)
    # Once it has stopped, uvicorn raises the signal again, which by default would skip the exit's flush.
    signal.signal(signal.SIGTERM, server.handle_exit)
    signal.signal(signal.SIGINT, server.handle_exit)
    print(url, flush=True)
    server.run([listener])


@app.command("mcp", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@options.policies
@options.policy_set
@options.record_only
@click.option("--agent", metavar="NAME", default="mcp", help="The agent's name in the evidence.")
@click.option("--user", metavar="ID", help="The id that policies read as context.user.id.")
@click.option("--session", metavar="ID", help="The session that the trace belongs to.")
@click.option("--context", metavar="JSON", default="{}", help="What policies read as context.")
@_seconds_option
def proxy_stdio(
    command: tuple[str, ...],
    policies: Path | None,
    policy_set: str | None,
    record_only: bool,
    agent: str,
    user: str | None,
    session: str | None,
    context: str,
    call_seconds: float,
) -> None:
    """Start an MCP server and stand between it and the client on standard input and output.

    COMMAND is the MCP server's command line.

    \b
    Example: execproof gateway mcp --policies shop.yaml --user u1 -- python server.py
    """
    import asyncio

    from execproof.gateway import mcp_stdio, strictjson
    from execproof.gateway.desk import Desk
    from execproof.gateway.limits import Options

    try:
        declared = strictjson.parse(context.encode(errors="surrogatepass"))
    except InputError as error:
        raise InputError(f"--context: {error}") from None
    guard = chosen_guard(policies, record_only, policy_set=policy_set, agent=agent)
    desk = Desk(guard, Options(call_seconds=call_seconds))
    code = asyncio.run(mcp_stdio.proxy(desk, guard.trace(user, session, declared), list(command)))
    sys.exit(code if code >= 0 else 128 - code)


@app.command()
def openapi() -> None:
    """Print the OpenAPI document of the HTTP API.

    \b
    Example: execproof gateway openapi > openapi.json
    """
    from execproof.gateway.server import documented_app

    print(json.dumps(documented_app().openapi(), indent=2))
