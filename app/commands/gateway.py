import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from execproof.commands.guarding import chosen_guard
from execproof.schemas.errors import InputError

if TYPE_CHECKING:
    from execproof.gateway.limits import Upstream

app = typer.Typer()

Policies = Annotated[Path | None, typer.Option(help="A policy file or folder; by default the setting's.")]
PolicySet = Annotated[str | None, typer.Option(help="Which set, if --policies is a folder.")]
RecordOnly = Annotated[bool, typer.Option("--record-only", help="Use no policies: allow and record all.")]
Seconds = Annotated[float, typer.Option(min=1, help="A call with no result for this long is closed.")]


def _upstreams(named: list[str]) -> dict[str, "Upstream"]:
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


@app.callback(invoke_without_command=True)
def gateway(
    invocation: typer.Context,
    policies: Policies = None,
    policy_set: PolicySet = None,
    record_only: RecordOnly = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8788,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name by which clients reach the gateway.")
    ] = None,
    trust: Annotated[
        list[str] | None, typer.Option(metavar="AGENT", help="May state a trace's user, context and id.")
    ] = None,
    mcp: Annotated[
        list[str] | None, typer.Option(metavar="NAME=URL", help="An MCP server, served at /mcp/NAME.")
    ] = None,
    rate: Annotated[float, typer.Option(min=1, help="Requests a second for each agent.")] = 500,
    call_seconds: Seconds = 600,
    trace_seconds: Annotated[float, typer.Option(min=1, help="A trace idle for this long is closed.")] = 900,
    envoy_skips_results: Annotated[
        bool, typer.Option("--envoy-skips-results", help="Let Envoy pass calls that have result policies.")
    ] = False,
    tls_cert: Annotated[Path | None, typer.Option(exists=True, help="A certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(exists=True, help="Its key, in PEM.")] = None,
) -> None:
    """Guard agents in any language: an HTTP API, an MCP proxy, Envoy's ext_authz and an OTLP receiver.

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

    hosts = frozenset([*(allow_host or ()), host])
    servers, trusted = _upstreams(mcp or []), frozenset(trust or ())
    options = Options(trusted, hosts, servers, rate, call_seconds, trace_seconds, envoy_skips_results)
    guard = chosen_guard(policies, record_only, policy_set=policy_set, agent="gateway")
    server = make_server(make_app(guard, options), STOP_SECONDS, tls_cert, tls_key)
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
def proxy_stdio(
    command: Annotated[list[str], typer.Argument(help="The MCP server's command line.")],
    policies: Policies = None,
    policy_set: PolicySet = None,
    record_only: RecordOnly = False,
    agent: Annotated[str, typer.Option(help="The agent's name in the evidence.")] = "mcp",
    user: Annotated[str | None, typer.Option(help="The id that policies read as context.user.id.")] = None,
    session: Annotated[str | None, typer.Option(help="The session that the trace belongs to.")] = None,
    context: Annotated[str, typer.Option(metavar="JSON", help="What policies read as context.")] = "{}",
    call_seconds: Seconds = 600,
) -> None:
    """Start an MCP server and stand between it and the client on standard input and output.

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
    code = asyncio.run(mcp_stdio.proxy(desk, guard.trace(user, session, declared), command))
    raise typer.Exit(code if code >= 0 else 128 - code)


@app.command()
def openapi() -> None:
    """Print the OpenAPI document of the HTTP API.

    Example: execproof gateway openapi > openapi.json
    """
    from execproof.gateway.server import documented_app

    print(json.dumps(documented_app().openapi(), indent=2))
