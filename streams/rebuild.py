"""Filling a database, empty or restored from a backup, from the topics. Nothing is published.

The log comes first, so that its erasures apply to the events that follow. Seals commit to findings, so
those are taken from the violations topic rather than found again under today's policies.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from execproof.anchoring.trust import Trust
from execproof.schemas import findings, wire
from execproof.schemas.entries import Entry, Tombstones
from execproof.schemas.errors import InputError
from execproof.schemas.events import Event
from execproof.schemas.findings import Finding, Rejection, Violation, to_micros
from execproof.schemas.keys import WRITER, Keyring
from execproof.schemas.publisher import Publisher
from execproof.schemas.reader import Reader
from execproof.schemas.settings import Settings
from execproof.sinks.store import Store
from execproof.streams.arrivals import Arrival, feed, read_runs
from execproof.streams.lanes import Clients, SealsLane
from execproof.streams.log import read_erasures
from execproof.streams.pipeline import Pipeline


@dataclass
class Rebuilt:
    log_entries: int = 0
    records: int = 0
    left_to_workers: int = 0  # records that the group has not committed
    expired: dict[str, int] = field(default_factory=dict)  # records, by topic and partition
    incomplete_traces: int = 0  # sealed with more events than the store now has


class _PastJudge:
    def __init__(self, found: dict[tuple[int, str], Finding]) -> None:
        self._by_seq: dict[int, list[Finding]] = defaultdict(list)
        for (seq, _), finding in found.items():
            self._by_seq[seq].append(finding)

    def feed(self, events: Sequence[Event], start: int) -> dict[int, list[Finding]]:
        seqs = range(start, start + len(events))
        return {seq: list(self._by_seq[seq]) for seq in seqs if seq in self._by_seq}


class _PastAuditor:
    """Finds what was published before."""

    digests: tuple[str, ...] = ()

    def __init__(self, store: Store, violations: Iterator[Violation]) -> None:
        self._store = store
        self._found: dict[str, dict[tuple[int, str], Finding]] = defaultdict(dict)
        for each in violations:
            if each.policy_id not in (findings.GAP, findings.FORK):  # the core finds these itself
                finding = Finding(*(getattr(each, name) for name in Finding.__struct_fields__))
                self._found[each.trace_id][each.seq, each.policy_id] = finding

    def refresh(self) -> None:
        """The past does not change."""

    def learn(self, texts: dict[str, str]) -> None:
        self._store.add_policies(texts)

    def judge(self, trace_id: str) -> _PastJudge:
        return _PastJudge(self._found.get(trace_id, {}))


class _Nowhere:
    """The topics have all this already."""

    def violations(self, violations: Sequence[Violation]) -> None: ...

    def entries(self, entries: Sequence[Entry]) -> None: ...

    def rejections(self, rejections: Sequence[Rejection]) -> None: ...


class Rebuilder:
    def __init__(self, settings: Settings, store: Store, reader: Reader) -> None:
        self._settings, self._store, self._reader = settings, store, reader
        self._result = Rebuilt()
        self._refused: dict[str, int] = {}  # a rejection's id, and when it was last refused
        self._refused_traces: set[str] = set()

    def run(self, progress: Callable[[int, int], None]) -> Rebuilt:
        """`progress` gets the records of events done, and their total."""
        settings, store, result = self._settings, self._store, self._result
        extents = self._reader.extents("events")
        if not extents:
            raise InputError(f"Kafka has no topic {settings.topic('events')} to rebuild from")
        committed = self._reader.committed("events", len(extents))
        clients = Clients(settings, store, self._reader, Publisher(settings))
        SealsLane(clients, lambda: nullcontext(lambda: None)).catch_up(0)
        result.log_entries = store.log_size()
        auditor = _PastAuditor(store, self._decoded("violations", wire.decode_violation))
        for rejection in self._decoded("rejected", wire.decode_rejection):
            self._refused[rejection.id] = to_micros(rejection.time) // 1000
            self._refused_traces.add(rejection.trace_id)
        # Revoked keys too: what was refused at the time is in the rejected topic, and the rest was sealed.
        keys = Trust.of_home(settings).keys_of(WRITER)
        spans = [range(held.start, min(held.stop, end)) for held, end in zip(extents, committed, strict=True)]
        for partition, (held, span) in enumerate(zip(extents, spans, strict=True)):
            self._note_expired("events", partition, held)
            result.left_to_workers += len(held) - len(span)
            pipeline = Pipeline(settings, store, _Nowhere(), [partition], auditor, lambda: keys)
            for records in self._reader.read("events", partition, span):
                for batch in read_runs(self._reader, settings.topic("events"), {partition: records}):
                    feed(pipeline, [arrival for arrival in batch if not self._was_refused(arrival)])
                result.records += len(records)
                progress(result.records, sum(map(len, spans)))
        self._restore_rejections()
        result.incomplete_traces = store.value("SELECT count() FROM trace_rows FINAL WHERE events < seal.1")
        return result

    def _note_expired(self, name: str, partition: int, held: range) -> None:
        if held.start:
            self._result.expired[f"{self._settings.topic(name)}/{partition}"] = held.start

    def _decoded(self, name: str, decode: Callable[[bytes], Any]) -> Iterator[Any]:
        for partition, held in enumerate(self._reader.extents(name)):
            self._note_expired(name, partition, held)
            for records in self._reader.read(name, partition, held):
                for record in records:
                    with suppress(InputError):  # not a worker's record
                        yield decode(self._reader.whole_value(record.value, record.headers))

    def _was_refused(self, arrival: Arrival) -> bool:
        """A run that was refused and later replayed must take its place in the trace at the replay."""
        _, record, item = arrival
        if isinstance(item, Rejection):
            return item.id in self._refused
        if not item.events or item.events[0].trace_id.hex() not in self._refused_traces:
            return False
        name = Rejection.of("", "", wire.encode_run(item)).id
        if record.timestamp <= self._refused.get(name, -1):
            return True
        self._refused.pop(name, None)
        return False

    def _restore_rejections(self) -> None:
        tombstones = Tombstones()
        for _, erasure in read_erasures(self._store, Keyring(self._settings.home)):
            tombstones.add(erasure)
        pending, size = [], 0
        for rejection in self._decoded("rejected", wire.decode_rejection):
            if rejection.id in self._refused:
                pending.append(_without_erased(rejection, tombstones))
                size += len(rejection.record)
            if size > 8 << 20:
                self._store.add_rejections(pending)
                pending, size = [], 0
        self._store.add_rejections(pending)


def _without_erased(rejection: Rejection, tombstones: Tombstones) -> Rejection:
    with suppress(InputError):
        if any(map(tombstones.cover, wire.decode_run(rejection.record).events)):
            return replace(rejection, record=b"")
    return rejection
