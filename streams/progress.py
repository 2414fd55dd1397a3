"""The store's notes of how far the workers had got in Kafka, and when."""

from typing import NamedTuple

from execproof.schemas.admin import Admin
from execproof.sinks.store import Store

_LATEST = """
    SELECT toUnixTimestamp64Micro(time), stored, ends, chunks_end, trouble FROM progress_rows
    WHERE topic_ids = {{topic_ids:String}} AND {} ORDER BY time DESC LIMIT 1"""


class Note(NamedTuple):
    time: int  # microseconds
    stored: list[int]  # for each partition of events, the offset before which the store had everything
    ends: list[int]  # and the offset of its next record
    chunks_end: int
    trouble: str = ""  # why Kafka does not keep records as it should


class Progress:
    """Offsets mean nothing in a topic that was made again, so each pair of topics has its own notes."""

    def __init__(self, store: Store, admin: Admin) -> None:
        self._store = store
        self._topic_ids = f"{admin.topic_id('events')} {admin.topic_id('chunks')}"

    def add(self, note: Note) -> None:
        self._store.insert("progress_rows", ("topic_ids", *Note._fields), (self._topic_ids, *note))

    def latest(self) -> Note | None:
        return self._find("true")

    def as_of(self, time: int) -> Note | None:
        return self._find("toUnixTimestamp64Micro(time) <= {time:Int64}", time=time)

    def latest_within(self, offsets: list[int]) -> Note | None:
        """From when the events topic held nothing at or after these offsets."""
        within = "arrayAll((last, n) -> last <= {offsets:Array(UInt64)}[n], ends, arrayEnumerate(ends))"
        return self._find(within, offsets=offsets)

    def stored(self, partition: int) -> int:
        """The furthest that the workers are known to have got."""
        query = "SELECT max(stored[{n:UInt32}]) FROM progress_rows WHERE topic_ids = {topic_ids:String}"
        return int(self._store.value(query, n=partition + 1, topic_ids=self._topic_ids))

    def _find(self, condition: str, **parameters: object) -> Note | None:
        rows = self._store.select(_LATEST.format(condition), topic_ids=self._topic_ids, **parameters)
        return Note(*rows[0]) if rows else None
