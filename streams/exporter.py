"""Exports sealed events, with their violations, as OTLP logs.

It follows the log, which is the one order that all workers agree on: each seal brings the events that
its trace has gained since the seal before. The place moves only once the receiver has them.
"""

from collections.abc import Iterator
from contextlib import closing

from filelock import FileLock, Timeout
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from execproof.anchoring.anchors.remote import resolve
from execproof.schemas.files import private_folder
from execproof.schemas.settings import Settings
from execproof.schemas.stored import StoredEvent
from execproof.sinks.otlp import OtlpTarget
from execproof.sinks.posting import Poster
from execproof.streams.access import StoreAccess
from execproof.streams.background import Deliveries
from execproof.streams.core import violations_of

POLL_SECONDS = 5.0
ENTRIES_A_STEP = 1000

_SEALS = """
    SELECT trace_id, maxIf(size, idx < {start:UInt64}), max(size) FROM (
        SELECT idx, trace_id, JSONExtractUInt(statement, 'size') AS size FROM log_rows
        WHERE kind = 'seal' AND idx < {end:UInt64} AND trace_id IN {ids:Array(String)}
    ) GROUP BY trace_id"""
_TRACES = """
    SELECT DISTINCT trace_id FROM log_rows
    WHERE kind = 'seal' AND idx >= {start:UInt64} AND idx < {end:UInt64}"""
_EVENTS = """
    started IN (SELECT fromUnixTimestamp64Micro(arrayJoin({starts:Array(Int64)}), 'UTC'))
    AND trace_id IN {ids:Array(String)}
    AND seq >= {firsts:Array(UInt64)}[indexOf({ids:Array(String)}, trace_id)]
    AND seq < {sizes:Array(UInt64)}[indexOf({ids:Array(String)}, trace_id)]
    AND (toUnixTimestamp64Micro(started), trace_id, seq)
        > ({started:Int64}, {trace_id:String}, {seq:UInt64})"""


class Exporter(Deliveries):
    """Does nothing without the `otlp` setting. Raises `InputError` if that is wrongly written."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        if settings.otlp:
            self._target = OtlpTarget(resolve(settings.otlp))
        super().__init__({"OTLP export": self._serve} if settings.otlp else {})

    def _serve(self) -> None:
        poster = Poster("OTLP export", self._target.url, self.stopping)
        alone = FileLock(private_folder(self._settings.home) / "export.lock", timeout=0, mode=0o600)
        with closing(poster), StoreAccess.shared(self._settings) as access:
            try:
                with alone:
                    while not self.stopping.is_set():
                        if not self._step(access, poster):
                            self.stopping.wait(POLL_SECONDS)
            except Timeout:  # another process of this home is exporting
                self.stopping.wait(POLL_SECONDS)

    def _step(self, access: StoreAccess, poster: Poster) -> bool:
        with access.use() as store:
            start = store.value("SELECT max(next_idx) FROM export_rows WHERE name = 'otlp'")
            end = min(store.log_size(), start + ENTRIES_A_STEP)
        if end <= start:
            return False
        self._target.send(poster, self._records(access, start, end))
        with access.use() as store:
            store.insert("export_rows", ("name", "next_idx"), ("otlp", end))
        return True

    def _records(self, access: StoreAccess, start: int, end: int) -> Iterator[LogRecord]:
        for row in _newly_sealed(access, start, end):
            yield self._target.event(row)
            yield from map(self._target.violation, violations_of([row]))


def _newly_sealed(access: StoreAccess, start: int, end: int) -> Iterator[StoredEvent]:
    """The store is free between pages, while the receiver is slow or away."""
    with access.use() as store:
        ids = [row[0] for row in store.select(_TRACES, start=start, end=end)]
        if not ids:
            return
        ids, firsts, sizes = map(list, zip(*store.select(_SEALS, start=start, end=end, ids=ids), strict=True))
        starts = [trace.started for trace in store.traces_by_id(ids)]
    wanted = {"ids": ids, "firsts": firsts, "sizes": sizes, "starts": starts}
    after = {"started": -(2**63), "trace_id": "", "seq": 0}
    while True:
        with access.use() as store:
            page = next(store.event_pages(_EVENTS, **wanted, **after), None)
        if page is None:
            return
        yield from page
        after = {"started": page[-1].started, "trace_id": page[-1].event.trace_id.hex(), "seq": page[-1].seq}
