"""What `execproof status` reports. One part being away never hides the others."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from execproof.schemas.errors import EvidenceError, ExecproofError, Unavailable
from execproof.schemas.keys import Keyring
from execproof.schemas.settings import Settings
from execproof.spool.reader import SpoolReader

if TYPE_CHECKING:
    from execproof.schemas.reader import Reader

PATIENCE_SECONDS = 5
LOW_DISK_BYTES = 1 << 30


@dataclass
class Check:
    name: str
    state: Literal["ok", "warning", "down", "wrong", "alarm"]
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


def check_all(settings: Settings) -> list[Check]:
    parts: dict[str, Callable[[Settings], Iterator[Check]]] = {
        "spool": _spool,
        "kafka": _kafka,
        "schema registry": _registry,
        "store": _store,
        "retention": _retention,
        "state": _state,
        "anchors": _anchors,
    }
    checks: list[Check] = []
    for name, part in parts.items():
        try:
            for check in part(settings):
                checks.append(check)  # one by one, so that those before a failure are kept
        except (Unavailable, OSError) as error:
            checks.append(Check(name, "down", str(error)))
        except ExecproofError as error:
            checks.append(Check(name, "alarm" if isinstance(error, EvidenceError) else "wrong", str(error)))
    return checks


def _ago(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{max(seconds, 0) / size:.0f} {name} ago"


def _spool(settings: Settings) -> Iterator[Check]:
    backlog = SpoolReader(settings.home / "spool", Keyring(settings.home).writer_key()).backlog()
    free = shutil.disk_usage(settings.home).free
    detail = f"{backlog:,} bytes wait in {settings.home / 'spool'}; {free / (1 << 30):,.1f} GiB free"
    state: Any = "ok" if free > LOW_DISK_BYTES else "warning"
    yield Check("spool", state, detail, {"backlog_bytes": backlog, "free_bytes": free})


def _kafka(settings: Settings) -> Iterator[Check]:
    if not settings.kafka:
        return
    from execproof.schemas.kafka import Cluster
    from execproof.schemas.reader import Reader

    cluster = Cluster.of(settings)
    with Reader(settings, PATIENCE_SECONDS) as reader:
        reader.extents("events")
        yield Check("kafka", "ok", f"{cluster} ({cluster.protocol})")
        # An agent's host has no store, and its account need not see the workers' group.
        with nullcontext() if settings.clickhouse else suppress(Unavailable):
            yield from _group(settings, reader)


def _group(settings: Settings, reader: "Reader") -> Iterator[Check]:
    from execproof.schemas.admin import Admin
    from execproof.schemas.kafka import Cluster

    workers = Admin(settings, PATIENCE_SECONDS).members()
    detail = "the cluster cannot say how many run" if workers is None else f"{workers} running"
    yield Check("workers", "warning" if workers == 0 else "ok", detail, {"count": workers})
    events, seals = _uncommitted(reader, "events"), _uncommitted(reader, "seals")
    counts = {"events": sum(map(len, events)), "seals": sum(map(len, seals))}
    firsts = [batch[0] for n, span in enumerate(events) for batch in reader.read("events", n, span[:1])]
    age = round(max((time.time() - first.timestamp / 1000 for first in firsts), default=0))
    detail = f"{counts['events']:,} records of events and {counts['seals']:,} log entries wait"
    detail += f"; the oldest came {_ago(age)}" if firsts else ""
    late = age > Cluster.of(settings).options.max_lag_seconds
    yield Check("lag", "warning" if late else "ok", detail, counts | {"age_seconds": age})


def _uncommitted(reader: "Reader", name: str) -> list[range]:
    extents = reader.extents(name)
    committed = reader.committed(name, len(extents)) if extents else []
    return [range(max(at, held.start), held.stop) for held, at in zip(extents, committed, strict=True)]


def _registry(settings: Settings) -> Iterator[Check]:
    if settings.kafka and settings.schema_registry:
        from execproof.schemas.registry import schema_id

        yield Check("schema registry", "ok", f"the schema of events has id {schema_id(settings, 'events')}")


def _store(settings: Settings) -> Iterator[Check]:
    if settings.kafka and not settings.clickhouse:
        yield Check("store", "ok", "not set here, as on an agent's host")
        return
    from execproof.streams.access import StoreAccess
    from execproof.streams.alerts import channel_faults

    with StoreAccess.shared(settings) as access, access.use() as store:
        version = store.value("SELECT version()")
        ((traces, events, unsealed),) = store.select(
            "SELECT count(), sum(events), countIf(events > seal.1) FROM trace_rows FINAL WHERE events > 0"
        )
        rejected = store.value("SELECT count() FROM rejected_rows FINAL")
        checkpoint, faults = store.latest_checkpoint(), channel_faults(settings, store)
    where = f"ClickHouse {version}" + ("" if settings.clickhouse else ", embedded")
    detail = f"{where}: {events:,} events in {traces:,} traces, {unsealed:,} not yet sealed"
    yield Check("store", "ok", detail, {"events": events, "traces": traces, "unsealed": unsealed})
    detail = f"{rejected:,} records; see `execproof rejected list`" if rejected else "none"
    yield Check("rejected", "warning" if rejected else "ok", detail, {"count": rejected})
    if checkpoint:
        age = time.time() - checkpoint.time / 1e6
        detail = f"{checkpoint.size:,} entries, signed {_ago(age)}"
        yield Check("log", "ok", detail, {"size": checkpoint.size, "age_seconds": round(age)})
    if faults or settings.channels:
        detail = "; ".join(faults) or ", ".join(settings.channels)
        yield Check("channels", "warning" if faults else "ok", detail, {"faults": faults})


def _retention(settings: Settings) -> Iterator[Check]:
    """As the workers found it, since it depends on their rights and not on this account's."""
    if not (settings.kafka and settings.clickhouse):
        return
    from execproof.schemas.admin import Admin
    from execproof.streams.access import StoreAccess
    from execproof.streams.progress import Progress
    from execproof.streams.pruner import LOOK_SECONDS

    # Other lines say so if Kafka or the store is down or wrongly set.
    with suppress(ExecproofError), StoreAccess.shared(settings) as access, access.use() as store:
        if note := Progress(store, Admin(settings, PATIENCE_SECONDS)).latest():
            age = round(time.time() - note.time / 1e6)
            detail = note.trouble or "only the workers delete events from Kafka, once stored"
            state: Any = "warning" if note.trouble or age > 2 * LOOK_SECONDS else "ok"
            yield Check("retention", state, f"{detail}; checked {_ago(age)}", {"age_seconds": age})


def _state(settings: Settings) -> Iterator[Check]:
    """Counters and approvals. While they are out of reach, calls that need them are denied."""
    if settings.state:
        from execproof.policies.state import open_state

        with closing(open_state(settings)) as state:
            state.secret()
        yield Check("state", "ok", "counters and approvals are reachable")


def _anchors(settings: Settings) -> Iterator[Check]:
    from execproof.anchoring.anchors.registry import Registry

    registry = Registry(settings.home)
    anchors = registry.active()
    if not anchors:
        yield Check("anchors", "warning", "none, so checkpoints are only signed; see `execproof anchor add`")
    for anchor in anchors:
        status = registry.status(anchor.name)
        age = round(time.time() - status.succeeded) if status.succeeded else None
        detail = "never anchored" if age is None else f"{status.size:,} entries anchored {_ago(age)}"
        state: Any = {"alarm": "alarm", "failing": "down"}.get(status.state, "ok")
        detail += f"; {status.error}" if status.error else ""
        yield Check(f"anchor {anchor.name}", state, detail, {"age_seconds": age, "size": status.size})
