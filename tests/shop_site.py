"""A small shop's home, with honest agents, a writer that signs whatever it is told, and a store to edit."""

import json
import time
from contextlib import ExitStack, contextmanager, suppress
from os import urandom

from click.testing import CliRunner
from services.authority import TimeStampAuthority

from execproof import Denied, Guard
from execproof.anchoring.anchors import rfc3161
from execproof.anchoring.anchors.registry import Registry
from execproof.anchoring.bundle import verify_bundle
from execproof.anchoring.trust import Trust
from execproof.audit.export import export_trace
from execproof.audit.store_check import verify_store
from execproof.cli import build
from execproof.schemas.events import JSON, policy_digest, to_json
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import load_settings
from execproof.spool.chain import Chain, sign_runs
from execproof.streams.access import StoreAccess
from execproof.streams.embedded import EmbeddedDriver

POLICIES = """\
policy_set: shop
counters:
  - {name: refunded, target: action.name == 'refund', add: action.params.amount,
     per: context.user.id, window: 24h}
policies:
  - {policy_id: tools, effect: ALLOW}
  - policy_id: refund_limit
    description: At most 500 a refund and 2000 in a day.
    target: action.name == 'refund'
    conditions: [action.params.amount <= 500, context.refunded + action.params.amount <= 2000]
    effect: DENY
    on_violation: alert_to_slack(#risk)
"""


class Site:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.settings = folder, stack, load_settings()
        self.keyring = Keyring(self.settings.home)
        self.access = stack.enter_context(StoreAccess.shared(self.settings))
        self.store = stack.enter_context(self.access.use())
        (folder / "shop.yaml").write_text(POLICIES)
        self.guard = Guard(policies=folder / "shop.yaml", agent="support")

        @self.guard.tool
        def refund(order, amount):
            return f"refunded order {order}"

        self.refund = refund

    def converse(self, user="ann", text="Refund order 7", store=True):
        """Events: 0 start, 1 instruction, 2 and 3 a refund, 4 a blocked refund, 5 answer, 6 end."""
        with self.guard.trace(user={"id": user}, session=f"session-of-{user}") as trace:
            trace.instruction(text)
            self.refund("7", 120)
            with suppress(Denied):
                self.refund("7", 900)
            trace.answer("Only part of it")
        self.guard.flush()
        if store:
            self.access.catch_up()
        return trace.id

    def write(self, chain, *steps, key=None, at=None):
        """Sign `(kind, content[, tool, verdict, detail])` steps as one run, without storing it."""
        events = []
        for kind, content, *rest in steps:
            tool, verdict, detail = rest or ("", "", None)
            flags, body = (0, content.encode()) if isinstance(content, str) else (JSON, to_json(content))
            now = at or time.time_ns() // 1000
            events.append(chain.extend(now, kind, tool, verdict, flags, to_json(detail or {}), body))
        return sign_runs(events, key or self.keyring.writer_key())

    def ingest(self, runs, seal=True):
        """Through a pipeline of its own, as a restarted worker would."""
        pipeline = EmbeddedDriver(self.settings, self.store, lambda: None).pipeline
        pipeline.process(runs)
        if seal:
            pipeline.seal_all()
        self.access._driver = None  # its sequencer has not seen these entries

    def claim_refund(self, amount, key="k" * 32, ordinal=1, total="0"):
        """A correctly signed trace whose event 1 says that the policies allowed this refund."""
        chain = new_chain()
        count = {"name": "refunded", "key": key, "ordinal": ordinal, "total": total, "add": str(amount)}
        detail = {"id": chain.writer.hex(), "policy": {"set": policy_digest(POLICIES), "counters": [count]}}
        action = ("action", {"order": "7", "amount": amount}, "refund", "ALLOW", detail)
        self.ingest(self.write(chain, ("start", {"user": {"id": "eve"}}), action, ("end", "")))
        return chain.trace_id.hex()

    def add_authority(self):
        authority = self.stack.enter_context(TimeStampAuthority(self.folder / "authority"))
        Registry(self.settings.home).add(rfc3161.connect("clock", authority.url, authority.ca)[0], "clock")

    def edit(self, *statements, **names):
        for statement in statements:
            sync = " SETTINGS mutations_sync = 2" if statement.startswith("ALTER") else ""
            self.store.command(statement.format(**names) + sync)

    def roll_back(self, size):
        """To how the store and the home were when the log had `size` entries."""
        later = f"SELECT trace_id FROM {self.store.name}.log_rows WHERE idx >= {size}"
        ids = [row[0] for row in self.store.select(later)]
        for table in ("event_rows", "trace_rows", "violation_rows"):
            self.edit(f"ALTER TABLE {table} DELETE WHERE trace_id IN {ids}")
        for table, column in (("log_rows", "idx + 1"), ("checkpoint_rows", "size"), ("receipt_rows", "size")):
            self.edit(f"ALTER TABLE {table} DELETE WHERE {column} > {size}")
        for memory in (self.settings.home / "checkpoints").iterdir():
            memory.unlink()
        self.access._driver = None

    def trust(self):
        return Trust.of_home(self.settings)

    def verify(self, **options):
        return verify_store(self.store, **options)

    def export(self, trace_id, **options):
        return export_trace(self.store, trace_id, **options).decode()

    def check(self, bundle, trust=None, **options):
        text = bundle if isinstance(bundle, str) else json.dumps(bundle)
        return verify_bundle(text, trust or self.trust(), **options)


def new_chain(trace_id=None):
    return Chain(bytes.fromhex(trace_id) if trace_id else urandom(16), "tester")


@contextmanager
def open_site(folder):
    with ExitStack() as stack:
        yield Site(folder, stack)


def run(*arguments, **options):
    """A command in this process. Its refusals are raised."""
    words = list(map(str, arguments))
    result = CliRunner().invoke(build(words[0]), words, catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result.stdout
