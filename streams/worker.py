"""A worker of the group: one thread takes what Faust fetched through the lanes, then moves the offsets.

Fetches wait in bounded inboxes. When ClickHouse is slow or away they fill, fetching stops, and the
backlog stays in Kafka. Nothing is committed before its lane has stored and published it.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from execproof.schemas.errors import Unavailable
from execproof.schemas.publisher import Publisher
from execproof.schemas.reader import Reader, Record
from execproof.schemas.settings import Settings
from execproof.schemas.topics import check_seals_topic, ensure_topics
from execproof.sinks.store import Store
from execproof.streams import metrics
from execproof.streams.faust_app import FaustDriver, Place
from execproof.streams.lanes import (
    TRANSIENT,
    Clients,
    CountingPublisher,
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

log = logging.getLogger("execproof")


@dataclass
class _Slot:
    lane: Lane | None = None
    fetches: deque[Sequence[Record]] = field(default_factory=deque)
    size: int = 0
    served: float = 0.0
    active: float = field(default_factory=time.monotonic)


def prepare_topics(settings: Settings) -> None:
    ensure_topics(settings)
    check_seals_topic(settings)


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
        publisher: Publisher = CountingPublisher(settings)
        self._clients = Clients(settings, store, Reader(settings), publisher)
        self._duties, self._stop, self._report = duties, stop, report
        self._slots: dict[Place, _Slot] = {}
        self._joined = False
        self._changed = threading.Condition()
        self._busy = threading.Lock()  # held while lanes work
        self._ticked = 0.0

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
        with self._changed:
            # The log is partition 0, even if someone gave its topic more.
            self._slots = {place: _Slot() for place in sorted(places) if place[0] != seals or not place[1]}
            self._joined = True
        metrics.ASSIGNMENTS.inc()
        log.info("assigned %s", ", ".join(f"{topic}/{number}" for topic, number in self._slots) or "nothing")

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
            if slots is self._slots and place in slots and not self._stop.is_set():
                slots[place].fetches.append(records)
                slots[place].size += size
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

    def _step(self, slots: dict[Place, _Slot]) -> None:
        for place, slot in slots.items():
            if slots is self._slots and slot.fetches and self._due(slot) <= time.monotonic():
                self._serve(place, slot)
        if slots is self._slots and time.monotonic() >= self._ticked + TICK_SECONDS:
            self._tick(slots)

    def _lane(self, place: Place, slot: _Slot) -> Lane:
        if slot.lane is None:
            events = self._clients.settings.topic("events")
            if place[0] == events:
                count = sum(topic == events for topic, _ in self._slots)
                slot.lane = EventsLane(self._clients, place[1], max(count, 1))
            else:
                slot.lane = SealsLane(self._clients, self._duties)
        return slot.lane

    def _serve(self, place: Place, slot: _Slot) -> None:
        with self._changed:
            fetches, size = list(slot.fetches), slot.size
        slot.served = time.monotonic()
        lane, joined = self._lane(place, slot), list(fetches[0])
        for records in fetches[1:]:
            if records[0].offset != joined[-1].offset + 1:
                lane.take(joined)
                joined = []
            joined += records
        lane.take(joined)
        with self._changed:
            for _ in fetches:
                slot.fetches.popleft()
            slot.size -= size
            slot.active = time.monotonic()
            self._changed.notify_all()

    def _tick(self, slots: dict[Place, _Slot]) -> None:
        for place, slot in slots.items():
            self._lane(place, slot).open()
        # Only a member of the group can commit, so a worker that was frozen past its timeout seals nothing.
        confirmed = self._commit(slots)
        quiet = not any(slot.fetches for slot in slots.values())
        for place, slot in slots.items() if confirmed else ():
            lane, end = self._lane(place, slot), self._driver.end_offset(place)
            if end <= lane.open():
                slot.active = time.monotonic()
            elif quiet and time.monotonic() > slot.active + STALL_SECONDS:
                lane.catch_up(min(end, lane.open() + 50_000))
            lane.tick()
        self._show_lag(slots)
        self._report(None if confirmed and self._joined else "waiting for Kafka's consumer group")
        self._ticked = time.monotonic()

    def _show_lag(self, slots: dict[Place, _Slot]) -> None:
        for place, slot in slots.items():
            if slot.lane and slot.lane.next_offset is not None:
                lag = max(self._driver.end_offset(place) - slot.lane.next_offset, 0)
                metrics.LAG.labels(slot.lane.name, place[1]).set(lag)

    def _commit(self, slots: dict[Place, _Slot]) -> bool:
        lanes = {place: slot.lane for place, slot in slots.items() if slot.lane}
        offsets = {place: lane.next_offset for place, lane in lanes.items() if lane.next_offset is not None}
        return not offsets or self._driver.commit(offsets)

    def _drain(self) -> None:
        """Finish what was fetched, and log the seals that came of it, unless a service is away."""
        with self._busy, suppress(*TRANSIENT):
            slots = self._slots
            for place, slot in slots.items():
                if slot.fetches:
                    self._serve(place, slot)
            for place, slot in slots.items():
                if isinstance(lane := self._lane(place, slot), SealsLane):
                    lane.catch_up()
        self.revoke()
