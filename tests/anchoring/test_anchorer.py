"""The scheduler and the command, over a real store and OpenSSL authorities."""

import json
import re
import shlex
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from click.testing import CliRunner
from manual import blocks
from msgspec.structs import replace
from services.anchor_peers import litewitness
from services.authority import TimeStampAuthority
from services.processes import wait_until

from execproof.anchoring.anchors import rfc3161
from execproof.anchoring.anchors.base import Level
from execproof.anchoring.anchors.receipts import check_receipt
from execproof.anchoring.anchors.registry import Registry, Status
from execproof.anchoring.checkpoint import parse_checkpoint, sign_checkpoint
from execproof.commands.anchor import app
from execproof.schemas.entries import Notice
from execproof.schemas.errors import EvidenceError, InputError, Unavailable
from execproof.schemas.keys import Keyring, SigningKey
from execproof.schemas.settings import load_settings
from execproof.sinks.store import Store
from execproof.streams import anchorer
from execproof.streams.access import StoreAccess


class Deployment:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.settings = folder, stack, load_settings()
        self.access = stack.enter_context(StoreAccess.shared(self.settings))
        self.registry = Registry(self.settings.home)

    def grow(self):
        self.access.log(Notice("test", {}, 0))

    def authority(self, name, every=0.1):
        tsa = self.stack.enter_context(TimeStampAuthority(self.folder / name))
        if every:
            self.registry.add(rfc3161.connect(name, tsa.url, tsa.ca)[0], name, every)
        tsa.requests = 0
        return tsa

    def scheduler(self):
        scheduler = anchorer.Anchorer(self.settings, self.access.use)
        scheduler.start()
        self.stack.callback(scheduler.stop)
        return scheduler

    def wait(self, name, **wanted):
        def reached():
            return all(getattr(self.registry.status(name), field) == value for field, value in wanted.items())

        wait_until(reached, f"{name} to reach {wanted}", interval=0.02)

    def receipts(self):
        with self.access.use() as store:
            return store.receipts(), {row.size: row.note for row in store.checkpoints()}


@pytest.fixture
def site(home, tmp_path, monkeypatch):
    monkeypatch.setattr(anchorer, "TICK_SECONDS", 0.02)
    with ExitStack() as stack:
        yield Deployment(tmp_path, stack)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_two_schedulers_notice_a_new_anchor_and_send_each_checkpoint_once(site):
    site.scheduler(), site.scheduler()
    tsa = site.authority("late")
    for size in (1, 2):
        site.grow()
        site.wait("late", size=size, state="ok")
    receipts, notes = site.receipts()
    assert (tsa.requests, [row.size for row in receipts]) == (2, [2, 1])
    keys = Keyring(site.settings.home).log_keys().values()
    for row in receipts:
        assert (
            check_receipt(row.receipt, notes[row.size], site.registry.pins(), keys).level is Level.TIMESTAMPED
        )


def test_hung_failing_and_misconfigured_anchors_delay_no_other_and_recover(site):
    hung, failing, _ = (site.authority(name) for name in ("hung", "failing", "sound"))
    (site.registry.folder / "damaged.json").write_text("{")
    release, answer = threading.Event(), hung.reply
    site.stack.callback(release.set)
    hung.reply = lambda query: release.wait() and answer(query)
    failing.reply = lambda query: b"out of order"
    site.scheduler()
    for size in (1, 2):
        site.grow()
        site.wait("sound", size=size)
    wait_until(lambda: site.registry.status("failing").failures > 1, "a retry")
    assert site.registry.status("hung").size == 0
    (site.registry.folder / "damaged.json").unlink()
    assert re.search(r"failing: failing .*\n  attempt \d+ failed .*malformed", run("status"))
    with pytest.raises(Unavailable, match="anchor failing"):
        run("status", "--check")
    del failing.reply
    release.set()
    for name in ("hung", "failing"):
        site.wait(name, size=2, state="ok")
    run("status", "--check")


@pytest.mark.parametrize(
    ("ago", "failures", "hurried", "due"),
    [
        (59, 0, False, False),
        (61, 0, False, True),
        (14, 0, True, False),
        (16, 0, True, True),
        (16, 1, False, True),
        (30, 6, True, False),
        (33, 6, False, True),
        (301, 5000, False, True),
        (-3600, 0, False, True),
    ],
)
def test_when_an_anchor_is_due(home, monkeypatch, ago, failures, hurried, due):
    registry, scheduler = Registry(home), anchorer.Anchorer(load_settings(), None)
    configured = registry.add(rfc3161.TimestampAnchor(rfc3161.TimestampPin("a", ""), "http://127.0.0.1:1"))
    registry.set_status(configured.name, Status(tried=10_000 - ago, failures=failures))
    monkeypatch.setattr(anchorer.time, "time", lambda: 10_000)
    if hurried:
        scheduler.hurry()
    assert scheduler._is_due(configured) == due
    assert not scheduler._is_due(replace(configured, retired=True))


def test_hurry_anchors_ahead_of_the_schedule(site, monkeypatch):
    monkeypatch.setattr(rfc3161.TimestampAnchor, "least_pause", 0)
    site.authority("hourly", 3600)
    site.grow()
    scheduler = site.scheduler()
    site.wait("hourly", size=1)
    site.grow()
    assert not scheduler._is_due(site.registry.get("hourly"))
    scheduler.hurry()
    site.wait("hourly", size=2)


def test_an_outage_of_the_store_is_forgotten_even_if_the_log_stays_idle(site, monkeypatch):
    site.authority("tsa")
    site.grow()
    site.scheduler()
    site.wait("tsa", state="ok")
    with monkeypatch.context() as patch:
        patch.setattr(Store, "latest_checkpoint", lambda store: store.select("SELECT broken"))
        site.wait("tsa", state="failing")
    site.wait("tsa", state="ok", size=1)


def test_an_export_does_not_wait_for_a_hung_anchor(site, monkeypatch):
    monkeypatch.setattr(anchorer, "EXPORT_SECONDS", 0.3)
    release = threading.Event()
    site.authority("hung").reply = lambda query: release.wait() and b""
    site.stack.callback(release.set)
    site.grow()
    assert anchorer.anchor_for_export(site.settings, site.access.use)["hung"].error == "no answer in 0.3 s"


def test_a_busy_log_exports_the_checkpoint_that_was_stamped(site):
    tsa = site.authority("tsa")
    answer = tsa.reply
    tsa.reply = lambda query: site.grow() or answer(query)
    site.grow()
    assert re.search(r"of size 1\.\ntsa: openssl", run("export", "--out", "anchored"))


def test_a_checkpoint_planted_in_the_store_is_never_anchored(site):
    tsa = site.authority("tsa")
    site.grow()
    planted = parse_checkpoint(site.receipts()[1][1])._replace(size=9)
    with site.access.use() as store:
        store.add_checkpoint(9, sign_checkpoint(planted, SigningKey(bytes(32))))
    with pytest.raises(EvidenceError, match="not signed by a trusted log key"):
        run("now")
    assert (tsa.requests, site.registry.status("tsa").state) == (0, "alarm")


def test_the_documented_commands(site):
    commands = blocks("docs/anchors.md", "sh")[0][1].splitlines()
    tsa = site.authority("tsa", every=None)
    assert run("status").startswith("No anchors")
    with pytest.raises(InputError, match="log is empty"):
        run("export", "--out", "anchored")
    for command in commands:
        site.grow()
        words = shlex.split(
            command.replace("$TSA_URL", tsa.url).replace("tsa-root.pem", str(tsa.ca)), comments=True
        )
        if words[0] == "openssl":
            assert subprocess.run(words, capture_output=True).stdout == b"Verification: OK\n"
        else:
            assert "rfc3161" in run(*words[2:])
    [row] = json.loads(run("list", "--format", "json"))
    assert (row["state"], row["size"]) == ("ok", len(commands) - 1)
    run("remove", "rfc3161")
    assert "openssl ts -verify" in run("export", "--out", "earlier", "--size", 1)
    with pytest.raises(InputError, match="no such anchor"):
        run("now")


@pytest.mark.peers
def test_a_witness_catches_a_store_restored_from_a_backup(site, tmp_path):
    witness = site.stack.enter_context(litewitness(tmp_path))
    site.grow()
    with pytest.raises(Unavailable, match="does not know this log"):
        run("add", "witness", witness.url, "--key", witness.key)
    witness.enroll(run("key").strip())
    site.grow()
    assert "holds the checkpoint of size 2" in run("now")
    [reading], _ = anchorer.read_anchors_back(
        site.settings, site.access.use, Registry(site.settings.home).pins()
    )
    assert (reading.level, reading.size, reading.error) == (Level.WITNESSED, 2, None)
    run("export", "--out", "anchored")
    assert "\u2014 witness.test " in Path("anchored/witness.cosigned.txt").read_text()

    with site.access.use() as store:
        for table, column in [("log_rows", "idx + 1"), ("checkpoint_rows", "size"), ("receipt_rows", "size")]:
            store.command(f"DELETE FROM {table} WHERE {column} > 1")
    [reading], _ = anchorer.read_anchors_back(
        site.settings, site.access.use, Registry(site.settings.home).pins()
    )
    assert isinstance(reading.error, EvidenceError)
    assert "rolled back" in reading.meaning
