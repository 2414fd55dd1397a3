"""Gathering the evidence for one trace, or for a period, from the store."""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from itertools import groupby

from execproof.anchoring.bundle import write_bundle
from execproof.anchoring.checkpoint import Checkpoint
from execproof.anchoring.evidence import (
    Evidence,
    Period,
    ProvedCheckpoint,
    ProvedEntry,
    TraceEvidence,
    policies_named,
)
from execproof.anchoring.merkle import HASH_SIZE, prove_consistency, prove_inclusion
from execproof.anchoring.trust import Trust, authentic_of
from execproof.audit.log_check import attest, check_since
from execproof.audit.traces import find_trace
from execproof.schemas.entries import Erasure, Notice, Seal
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.keys import LOG, Keyring
from execproof.schemas.stored import LogRow, StoredEvent
from execproof.sinks.store import IDS_A_QUERY, Store, in_pages
from execproof.streams.anchorer import anchor_for_export
from execproof.streams.logged import GRACE_SECONDS, log_and_wait, wait_until

MAX_PERIOD_EVENTS = 200_000

log = logging.getLogger("execproof")


def export_trace(
    store: Store, trace_id: str, only: Collection[int] | None = None, since: Checkpoint | None = None
) -> bytes:
    """A trace's bundle. With `only`, the bodies of all other events are withheld."""
    return sign(store, trace_evidence(store, trace_id, only, since))


def sign(store: Store, evidence: Evidence) -> bytes:
    return write_bundle(evidence, Keyring(store.settings.home).log_key())


def trace_evidence(
    store: Store, wanted: str, only: Collection[int] | None = None, since: Checkpoint | None = None
) -> Evidence:
    """Waits for the trace's seal in a cluster, and anchors the newest checkpoint."""
    trace = find_trace(store, wanted)

    def sealed() -> bool:
        (now,), latest = store.traces_by_id([trace.trace_id]), store.latest_checkpoint()
        return now.sealed >= trace.events and latest is not None and latest.size > now.seal_index

    if store.settings.kafka and not wait_until(sealed, store.settings.idle_seconds + GRACE_SECONDS):
        log.warning("trace %s is still open; only its sealed events can be exported", trace.trace_id)
    _anchor(store)
    evidence = sealed_evidence(store, trace.trace_id, since)
    if evidence is None:
        raise Unavailable(
            f"trace {trace.trace_id} is not yet sealed under a checkpoint; is a worker running?"
        )
    if only is not None:
        _withhold(evidence, only)
    return evidence


def sealed_evidence(store: Store, trace_id: str, since: Checkpoint | None = None) -> Evidence | None:
    """What the newest checkpoint covers of a trace, if anything."""
    gatherer = _Gatherer(store)
    traces = gatherer.traces([trace_id], gatherer.size)
    return gatherer.finish(traces, max(gatherer.rows), since) if traces else None


def period_evidence(store: Store, period: Period, since: Checkpoint | None = None) -> Evidence:
    """Every trace sealed in the period, which ends now at the latest."""
    period = Period(period.start, min(period.end, time.time_ns() // 1000))
    if period.start >= period.end:
        raise InputError("the period must start before it ends, and in the past")

    def first_from(moment: int) -> int | None:
        rows = store.log_rows("logged >= fromUnixTimestamp64Micro({moment:Int64})", 1, moment=moment)
        return rows[0].index if rows else None

    if first_from(period.end) is None:
        log_and_wait(store, Notice("period_closed", {}, period.end))
    start, stop = first_from(period.start), first_from(period.end)
    if start is None or stop is None or not wait_until(lambda: _Gatherer(store).size > stop, GRACE_SECONDS):
        raise Unavailable("no checkpoint covers the end of the period yet; try again")
    _check_size(stop - start)
    _anchor(store)
    gatherer = _Gatherer(store)
    rows = store.log_rows("idx BETWEEN {low:UInt64} AND {stop:UInt64}", low=max(start - 1, 0), stop=stop)
    gatherer.rows |= {row.index: row for row in rows}
    seals = authentic_of(Seal, (row for row in rows if start <= row.index < stop), gatherer.keys)
    sizes = {seal.trace_id: seal.size for _, seal in sorted(seals, key=lambda pair: pair[1].size)}
    _check_size(sum(sizes.values()))
    evidence = gatherer.finish(gatherer.traces(sizes, stop), stop, since)
    evidence.period = period
    return evidence


class _Gatherer:
    """Collects log entries under the checkpoint that is newest when it is made."""

    def __init__(self, store: Store) -> None:
        self._store = store
        latest = store.latest_checkpoint()
        self.size, self._note = (latest.size, latest.note) if latest else (0, "")
        self._trust = Trust.of_home(store.settings)
        self.keys = self._trust.keys_of(LOG)
        self.rows: dict[int, LogRow] = {}

    def traces(self, trace_ids: Collection[str], stop: int) -> list[TraceEvidence]:
        """As far as entries before `stop` seal them. Every seal goes in: the last may be of edited rows."""
        sizes: dict[str, int] = {}
        for ids in in_pages(trace_ids):
            where = "trace_id IN {ids:Array(String)} AND idx < {stop:UInt64}"
            for row, seal in authentic_of(Seal, self._store.log_rows(where, ids=ids, stop=stop), self.keys):
                sizes[seal.trace_id] = max(seal.size, sizes.get(seal.trace_id, 0))
                self.rows[row.index] = row
        traces = {trace_id: TraceEvidence(trace_id, []) for trace_id in sizes}
        stored = self._store.events_of(self._store.traces_by_id(sizes))
        for trace_id, rows in groupby(stored, lambda row: row.event.trace_id.hex()):
            traces[trace_id].rows += [row for row in rows if row.seq < sizes[trace_id]]
        return list(traces.values())

    def finish(self, traces: list[TraceEvidence], last: int, since: Checkpoint | None) -> Evidence:
        """`last` is the index of the newest entry that an anchor must cover."""
        rows = [row for trace in traces for row in trace.rows]
        self._add_erasures([row for row in rows if row.event.erased])
        texts = {digest: self._store.policy_text(digest) for digest in sorted(policies_named(rows))}
        policies = {digest: text for digest, text in texts.items() if text is not None}
        return Evidence(traces, policies, self._entries(), self._checkpoints(last, since))

    def _add_erasures(self, erased: list[StoredEvent]) -> None:
        newest = {
            row.event.trace_id.hex(): row.event.time for row in sorted(erased, key=lambda r: r.event.time)
        }
        if not newest:
            return
        # An erasure may be newer than the checkpoint that was read before the events.
        if latest := self._store.latest_checkpoint():
            self.size, self._note = latest.size, latest.note
        rows = self._store.log_rows("kind = 'erasure' AND idx < {size:UInt64}", size=self.size)
        for row, erasure in authentic_of(Erasure, rows, self.keys):
            named = set(erasure.trace_ids)
            left = {name: at for name, at in newest.items() if at >= erasure.before and name not in named}
            if len(left) < len(newest):
                self.rows[row.index], newest = row, left
            if not newest:
                return

    def _entries(self) -> list[ProvedEntry]:
        needed: set[tuple[int, int]] = set()

        def note_needs(nodes: Sequence[tuple[int, int]]) -> list[bytes]:
            needed.update(nodes)
            return [bytes(HASH_SIZE)] * len(nodes)

        # A dry run lists the nodes of all proofs, so that they are read in few queries.
        for index in self.rows:
            prove_inclusion(index, self.size, note_needs)
        listed, hashes = sorted(needed), dict[tuple[int, int], bytes]()
        for at in range(0, len(listed), IDS_A_QUERY):
            page = listed[at : at + IDS_A_QUERY]
            hashes.update(zip(page, self._store.read_nodes(page), strict=True))

        def read(nodes: Sequence[tuple[int, int]]) -> list[bytes]:
            return [hashes[node] for node in nodes]

        return [
            ProvedEntry(index, row.logged, row.entry, prove_inclusion(index, self.size, read))
            for index, row in sorted(self.rows.items())
        ]

    def _checkpoints(self, last: int, since: Checkpoint | None) -> list[ProvedCheckpoint]:
        """The newest, and for each anchor the first that covers `last`, which gives the earliest time."""
        store = self._store
        notes: dict[tuple[int, str], list[bytes]] = {(self.size, self._note): []}
        firsts = (
            "SELECT anchor, min(size) FROM receipt_rows WHERE size BETWEEN {low:UInt64} AND {high:UInt64}"
        )
        for anchor, size in store.select(f"{firsts} GROUP BY 1 ORDER BY 1", low=last + 1, high=self.size):
            (receipt,) = store.receipts("anchor = {a:String} AND size = {s:UInt64}", 1, a=anchor, s=size)
            note, _ = attest(receipt, self._notes(size), self._trust)
            notes.setdefault((size, note), []).append(receipt.receipt)
        if since and since.size:
            check_since(store, since, self.size)
            earlier = self._notes(since.size)
            if not earlier:
                raise Unavailable(f"the store no longer holds the checkpoint of size {since.size}")
            notes.setdefault((since.size, earlier[0]), [])
        return [
            ProvedCheckpoint(note, prove_consistency(size, self.size, store.read_nodes), receipts)
            for (size, note), receipts in notes.items()
        ]

    def _notes(self, size: int) -> list[str]:
        return [row.note for row in self._store.checkpoints("size = {size:UInt64}", size=size)]


def _anchor(store: Store) -> None:
    for name, status in anchor_for_export(store.settings, lambda: nullcontext(store)).items():
        if status.error:
            log.warning("anchor %s did not take the newest checkpoint: %s", name, status.error)


def _check_size(count: int) -> None:
    if count > MAX_PERIOD_EVENTS:
        raise InputError(f"the period holds more than {MAX_PERIOD_EVENTS:,} events; export it in parts")


def _withhold(evidence: Evidence, only: Collection[int]) -> None:
    (trace,) = evidence.traces
    if beyond := [seq for seq in only if not 0 <= seq < len(trace.rows)]:
        raise InputError(f"the trace has events 0 to {len(trace.rows) - 1}, and no event {min(beyond)}")
    for row in trace.rows:
        if row.seq not in only and not row.event.erased:
            row.event.erase()
            trace.withheld.add(row.seq)
    named = policies_named(trace.rows)
    evidence.policies = {digest: text for digest, text in evidence.policies.items() if digest in named}
