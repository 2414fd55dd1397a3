"""The log of a long-running command: text for a person, or one JSON object a line."""

import json
import logging
import os
from datetime import UTC, datetime

from execproof.audit.text import printable

REPEAT_SECONDS = 10


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info and record.exc_info[0]:
            fields["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields | {"logger": record.name, "pid": os.getpid()})
        return printable(" ".join(fields.values()), keep_lines="exception" in fields)


class _Repeats(logging.Filter):
    """Client libraries complain many times a second while a server is away."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        place = record.pathname, record.lineno
        if not record.name.startswith("execproof"):
            if 0 <= record.created - self._shown.get(place, 0) < REPEAT_SECONDS:
                return False
            self._shown[place] = record.created
            if record.name.startswith("aiokafka") and record.levelno == logging.ERROR:
                record.levelname = "WARNING"  # it tries again by itself
        return True


def log_to_stderr(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    handler.addFilter(_Repeats())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("execproof").setLevel(logging.INFO)
    # Its failures come back as exceptions, and are logged once, there.
    logging.getLogger("clickhouse_connect").setLevel(logging.CRITICAL)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
