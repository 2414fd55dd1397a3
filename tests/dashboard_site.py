"""A dashboard for tests: in this process, or as the real command."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

from fastapi.testclient import TestClient

from execproof import Denied, Guard
from execproof.audit.dashboard.server import build_app
from execproof.audit.dashboard.sessions import Sessions
from execproof.schemas.settings import Settings
from execproof.schemas.tokens import ROLES, Tokens
from execproof.streams.access import StoreAccess

URL = "http://127.0.0.1:8400"
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
SQL = "x' OR 1=1; DROP TABLE event_rows -- \\ {id:String} %s\t\""
FORMULA = '=HYPERLINK("http://example.com","open")'

POLICIES = """\
# Who may do what.
policy_set: shop

policies:
  - policy_id: any_tool  # the rest narrow this
    effect: ALLOW

  # Agreed with the risk team.
  - policy_id: refund_limit
    description: At most 500 a refund.
    target: action.name == 'refund'
    conditions:
      - action.params.amount <= 500  # in euros
    effect: DENY

  # Never without a person.
  - policy_id: a_person_closes
    target: action.name == 'close_account'
    effect: REQUIRE_APPROVAL
"""


def shop_in(folder, settings=None):
    """A home with a token for each role, a policy file, and a Guard that reads it."""
    settings = settings or Settings(home=folder / "home")
    file = folder / "shop.yaml"
    file.write_text(POLICIES)
    tokens = {role: Tokens(settings.home).create(f"{role}-desk", [role]) for role in ROLES}
    guard = Guard(file, "support", settings=settings)

    def call(tool, text="Help me", user="u1", session=None, agent=None, **params):
        """Record a trace of one call, and return its id."""
        with guard.trace(user, session, agent=agent) as trace, suppress(Denied):
            trace.instruction(text)
            guard.begin(tool, params).finish("done")
        return trace.id

    return SimpleNamespace(settings=settings, file=file, tokens=tokens, guard=guard, call=call)


@contextmanager
def site_in(folder, settings=None):
    site = shop_in(folder, settings)
    with StoreAccess.shared(site.settings) as site.access:
        site.sessions = Sessions(site.settings.home, with_link=True)
        site.app = build_app(site.access, site.sessions, urlsplit(URL), site.file)

        def client(role=None):
            headers = {"Authorization": f"Bearer {site.tokens[role]}"} if role else {}
            return TestClient(site.app, URL, headers=headers, follow_redirects=False)

        def get(path, **query):
            response = client("viewer").get(f"/api{path}", params=query)
            assert response.status_code == 200, response.text
            return response.json()

        def store_all():
            site.guard.flush()
            site.access.catch_up()

        site.client, site.get, site.store_all = client, get, store_all
        yield site


def environment(home):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("EXECPROOF_")}
    return kept | {"EXECPROOF_HOME": str(home)}


@contextmanager
def serving(home, *arguments):
    """Runs `execproof serve`, and gives its sign-in link. It must stop cleanly."""
    command = ["execproof", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        command, env=environment(home), cwd=home, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            link = server.stdout.readline().strip()
            assert link, "serve ended without a link"
            yield link
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(60)
            finally:
                server.kill()
    assert server.returncode == 0
