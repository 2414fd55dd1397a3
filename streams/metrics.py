"""What a worker counts, for Prometheus. No label holds anything that an agent or user said."""

import logging
from collections.abc import Sequence

from prometheus_client import Counter, Gauge, Histogram

from execproof.schemas.entries import Entry
from execproof.schemas.findings import Rejection, Violation
from execproof.schemas.publisher import Publisher

RECORDS = Counter("execproof_records", "Kafka records processed, repeats included", ["topic"])
EVENTS = Counter("execproof_events", "Events in the records processed, repeats included")
VIOLATIONS = Counter("execproof_violations", "Violations published, repeats included", ["effect"])
REJECTIONS = Counter("execproof_rejections", "Records rejected")
ENTRIES = Counter("execproof_log_entries", "Seals and other entries sent to the log")
FAILURES = Counter("execproof_retries", "Attempts that found Kafka, ClickHouse or the disk out of order")
ASSIGNMENTS = Counter("execproof_assignments", "Times that the group gave this worker its partitions")
LAG = Gauge("execproof_lag_records", "Records not yet processed", ["topic", "partition"])
SPOOL = Gauge("execproof_spool_backlog_bytes", "Bytes that wait in this home's spool")
ANCHOR_SUCCESS = Gauge("execproof_anchor_success_timestamp_seconds", "Latest receipt", ["anchor"])
ANCHOR_FAILURES = Gauge("execproof_anchor_failures", "Failures since the latest receipt", ["anchor"])
BATCH_SECONDS = Histogram("execproof_batch_seconds", "Time to process and store one batch", ["topic"])

log = logging.getLogger("execproof")


class CountingPublisher(Publisher):
    def violations(self, violations: Sequence[Violation]) -> None:
        super().violations(violations)
        for violation in violations:
            VIOLATIONS.labels(violation.effect).inc()

    def entries(self, entries: Sequence[Entry]) -> None:
        super().entries(entries)
        ENTRIES.inc(len(entries))

    def rejections(self, rejections: Sequence[Rejection]) -> None:
        super().rejections(rejections)
        REJECTIONS.inc(len(rejections))
        log.warning("rejected %d records; the first: %s", len(rejections), rejections[0].reason)
