"""Turning records of the events topic into what a pipeline takes: runs, or rejections with a reason."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from execproof.schemas import wire
from execproof.schemas.errors import InputError
from execproof.schemas.events import Run
from execproof.schemas.findings import Rejection
from execproof.schemas.publisher import DAMAGED_KEY, FILLER_KEY
from execproof.schemas.reader import Reader, Record
from execproof.streams.pipeline import Pipeline

BATCH_BYTES = 16 << 20  # above a worker's full inbox: each further batch costs several queries of 8 ms

Fetched = Mapping[int, Sequence[Record]]  # by partition


class Arrival(NamedTuple):
    partition: int
    record: Record
    item: Run | Rejection


def read_runs(reader: Reader, topic: str, fetched: Fetched) -> Iterator[list[Arrival]]:
    """In batches that fit in memory, however large the values that the records point to."""
    batch: list[Arrival] = []
    size = 0
    for partition, records in fetched.items():
        for record in records:
            if record.value is None and record.key == FILLER_KEY.encode():
                continue
            value, place = b"", f"{topic}/{partition}@{record.offset}"
            try:
                value = reader.whole_value(record.value, record.headers)
                item = _read_run(record.key or b"", value, place)
            except InputError as error:
                item = Rejection.of(str(error), place, value or place.encode())
            batch.append(Arrival(partition, record, item))
            size += len(value)
            if size >= BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def feed(pipeline: Pipeline, batch: Sequence[Arrival]) -> None:
    partition_of = {
        item.events[0].trace_id: partition
        for partition, _, item in batch
        if isinstance(item, Run) and item.events
    }
    pipeline.process([arrival.item for arrival in batch], partition_of)


def _read_run(key: bytes, value: bytes, place: str) -> Run | Rejection:
    label = key[:200].decode(errors="replace")
    if label.startswith(DAMAGED_KEY):
        return Rejection.of(f"an agent's spool is damaged at {label.removeprefix(DAMAGED_KEY)}", place, value)
    run = wire.decode_run(value)
    if run.events and label != (trace_id := run.events[0].trace_id.hex()):
        # Under another key a trace would reach a second worker, and both would number its events.
        return Rejection.of("the record's key is not its trace id", place, value, trace_id[:32])
    return run
