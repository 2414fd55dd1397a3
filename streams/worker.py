"""A worker of the group: one thread takes what Faust fetched through the lanes, then moves the offsets.

Fetches wait in a bounded inbox. When ClickHouse is slow or away it fills, fetching stops, and the
backlog stays in Kafka. Nothing is committed before its lane has stored and published it.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from execproof.schemas.admin import Admin
from execproof.schemas.errors import EvidenceError, Unavailable
from execproof.schemas.reader import Reader, Record
from execproof.schemas.settings import Settings
from execproof.sinks.store import Store
from execproof.streams import metrics
from execproof.streams.faust_app import FaustDriver, Place
from execproof.streams.lanes import (
    TRANSIENT,
    Clients,
    Duties,
    EventsLane,
    Lane,
    SealsLane,
)

INBOX_BYTES = 8 << 20  # over all partitions
RECORD_OVERHEAD = 400
TICK_SECONDS = 1.0
STALL_SECONDS = 3.0  # a lane that is behind and gets nothing for this long reads for itself
LONGEST_BACKOFF_SECONDS = 5.0
DRAIN_SECONDS = 20.0
DESCRIBE_SECONDS = 5.0

log = logging.getLogger("execproof")


@dataclass
class _Slot:
    """One topic's assigned partitions, and their fetches that wait."""

    topic: str
    partitions: list[int]
    lane: Lane | None = None  # made by the working thread
    fetches: list[tuple[int, Sequence[Record]]] = field(default_factory=list)
    size: int = 0
    served: float = 0.0
    behind: dict[int, tuple[int, float]] = field(default_factory=dict)  # at which offset, and since when


class Worker:
    """`report` is told why the worker is not making progress, or None when it is."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        duties: Duties,
        stop: threading.Event,
        report: Callable[[str | None], None],
    ) -> None:
        self._clients = Clients(settings, store, Reader(settings), metrics.CountingPublisher(settings))
        self._duties, self._stop, self._report = duties, stop, report
        self._slots: dict[str, _Slot] = {}
        self._joined = False
        self._changed = threading.Condition()
        self._busy = threading.Lock()  # held while lanes work
        self._ticked = 0.0
        self._admin = Admin(settings, DESCRIBE_SECONDS)
        self._topic_ids = {name: self._admin.topic_id(name) for name in (EventsLane.name, SealsLane.name)}

    async def run(self) -> None:
        """Until `stop` is set. Raises whatever cannot be cured by trying again."""
        self._driver = FaustDriver(self._clients.settings, self)
        working = asyncio.get_running_loop().create_future()
        threading.Thread(target=self._work_for, args=[working], name="lanes", daemon=True).start()
        fetching = asyncio.create_task(self._driver.run())
        while not (working.done() or fetching.done() or self._stop.is_set()):
            await asyncio.wait([working, fetching], timeout=0.2, return_when=asyncio.FIRST_COMPLETED)
        crash = fetching.result() if fetching.done() else None
        self._stop.set()
        with self._changed:
            self._changed.notify_all()
        await asyncio.wait([working], timeout=DRAIN_SECONDS)
        await asyncio.wait([asyncio.create_task(self._driver.stop())], timeout=5)
        if working.done():
            working.result()
        if crash:
            raise Unavailable(f"the Kafka consumer stopped: {crash!r}")

    def assign(self, places: set[Place]) -> None:
        seals = self._clients.settings.topic("seals")
        # The log is partition 0, even if someone gave its topic more.
        used = sorted((topic, number) for topic, number in places if topic != seals or not number)
        slots: dict[str, _Slot] = {}
        for topic, number in used:
            slots.setdefault(topic, _Slot(topic, [])).partitions.append(number)
        with self._changed:
            self._slots, self._joined = slots, True
        metrics.ASSIGNMENTS.inc()
        log.info("assigned %s", ", ".join(f"{topic}/{number}" for topic, number in used) or "nothing")

    def revoke(self) -> None:
        """Lets the batch in hand finish, and forgets the rest: the next owner reads it again."""
        with self._changed:
            slots, self._slots, self._joined = self._slots, {}, False
            self._changed.notify_all()
        with self._busy:
            self._commit(slots)
            for slot in slots.values():
                if slot.lane:
                    slot.lane.close()
            metrics.LAG.clear()

    def deliver(self, place: Place, records: Sequence[Record]) -> None:
        size = sum(len(record.value or b"") for record in records) + RECORD_OVERHEAD * len(records)
        with self._changed:
            slots = self._slots
            self._changed.wait_for(
                lambda: self._stop.is_set() or sum(each.size for each in self._slots.values()) < INBOX_BYTES
            )
            slot = slots.get(place[0])
            if slots is self._slots and slot and place[1] in slot.partitions and not self._stop.is_set():
                slot.fetches.append((place[1], records))
                slot.size += size
                self._changed.notify_all()

    def _work_for(self, outcome: asyncio.Future[None]) -> None:
        try:
            with closing(self._clients.reader), closing(self._clients.publisher):
                self._work()
        except BaseException as error:
            outcome.get_loop().call_soon_threadsafe(outcome.set_exception, error)
        else:
            outcome.get_loop().call_soon_threadsafe(outcome.set_result, None)

    def _work(self) -> None:
        backoff = 0.0
        while not self._stop.wait(backoff):
            with self._changed:
                if (wait := self._seconds_to_wait()) > 0:
                    self._changed.wait(wait)
                    continue
            try:
                with self._busy:
                    self._step(self._slots)
                backoff = 0
            except TRANSIENT as error:
                backoff = min(2 * backoff + 0.1, LONGEST_BACKOFF_SECONDS)
                metrics.FAILURES.inc()
                self._report(str(error))
                self._show_lag(self._slots)
        self._drain()

    def _seconds_to_wait(self) -> float:
        due = [self._due(slot) for slot in self._slots.values() if slot.fetches]
        return min([self._ticked + TICK_SECONDS, *due]) - time.monotonic()

    def _due(self, slot: _Slot) -> float:
        return slot.served + slot.lane.pause if slot.lane and slot.size < INBOX_BYTES / 8 else 0

    def _step(self, slots: dict[str, _Slot]) -> None:
        for slot in slots.values():
            if slots is self._slots and slot.fetches and self._due(slot) <= time.monotonic():
                self._serve(slot)
        if slots is self._slots and time.monotonic() >= self._ticked + TICK_SECONDS:
            self._tick(slots)

    def _lane(self, slot: _Slot) -> Lane:
        if slot.lane is None:
            if slot.topic == self._clients.settings.topic("events"):
                slot.lane = EventsLane(self._clients, slot.partitions)
            else:
                slot.lane = SealsLane(self._clients, self._duties)
        return slot.lane

    def _serve(self, slot: _Slot) -> None:
        with self._changed:
            fetches, size = slot.fetches[:], slot.size
        slot.served = time.monotonic()
        if fetches and isinstance(self._lane(slot), SealsLane):
            self._check_topics()  # skipped events are read again later, but the log is written once
        self._lane(slot).take(fetches)
        with self._changed:
            del slot.fetches[: len(fetches)]
            slot.size -= size
            self._changed.notify_all()

    def _tick(self, slots: dict[str, _Slot]) -> None:
        for slot in slots.values():
            self._lane(slot).open()
        # Only a member of the group can commit, so a worker that was frozen past its timeout seals nothing.
        if confirmed := self._commit(slots):
            self._check_topics()
            for slot in slots.values():
                self._read_if_stalled(slot)
                self._lane(slot).tick()
        self._show_lag(slots)
        self._report(None if confirmed and self._joined else "waiting for Kafka's consumer group")
        self._ticked = time.monotonic()

    def _check_topics(self) -> None:
        """The consumer, the inbox and the lanes all hold offsets, so only a new process is rid of them."""
        for name, known in self._topic_ids.items():
            if self._admin.topic_id(name) != known:
                raise EvidenceError(
                    f"topic {self._clients.settings.topic(name)} was deleted and created again, and what the"
                    " workers had not read of it is lost; start this worker again"
                )

    def _read_if_stalled(self, slot: _Slot) -> None:
        """Covers a dropped fetch with none after it, and a partition that has lost its end."""
        lane, now = self._lane(slot), time.monotonic()
        for partition, offset in list(lane.offsets.items()):
            end = self._driver.end_offset((slot.topic, partition))
            stuck_at, since = slot.behind.get(partition, (None, now))
            if end in (0, offset):
                slot.behind.pop(partition, None)
            elif stuck_at != offset:
                slot.behind[partition] = offset, now
            elif now > since + STALL_SECONDS and end > offset:
                lane.catch_up(partition, min(end, offset + 50_000))
            elif now > since + STALL_SECONDS:
                lane.offsets = {}
                slot.behind.clear()
                return

    def _show_lag(self, slots: dict[str, _Slot]) -> None:
        for lane in filter(None, (slot.lane for slot in slots.values())):
            for partition, offset in lane.offsets.items():
                end = self._driver.end_offset((lane.topic, partition))
                metrics.LAG.labels(lane.name, partition).set(max(end - offset, 0))

    def _commit(self, slots: dict[str, _Slot]) -> bool:
        lanes = filter(None, (slot.lane for slot in slots.values()))
        offsets = {
            (lane.topic, number): (offset, self._topic_ids[lane.name])
            for lane in lanes
            for number, offset in lane.offsets.items()
        }
        return not offsets or self._driver.commit(offsets)

    def _drain(self) -> None:
        """Finish what was fetched, and log the seals that came of it, unless a service is away."""
        with self._busy, suppress(*TRANSIENT):
            slots = self._slots if self._commit(self._slots) else {}
            for slot in slots.values():  # events come before seals
                self._serve(slot)
                if isinstance(slot.lane, SealsLane):
                    slot.lane.catch_up(0)
        self.revoke()
