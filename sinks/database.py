"""A connection to ClickHouse: a server, or the engine in this process. The SQL is the same."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import clickhouse_connect
import msgspec
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError, StreamFailureError

from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.files import private_folder
from execproof.schemas.settings import Settings

# Columns with these names hold bytes, which must not be read as text.
_BINARY = dict.fromkeys(
    ("salt", "detail", "content", "signature", "statement", "nodes", "receipt", "record"), "bytes"
)
# Rows come in batches already, and an insert must be on disk when it returns.
_INSERT: dict[str, Any] = {"async_insert": 0}
# A worker numbers events after those it reads back, so no replica may answer without the latest insert.
_REPLICATED_INSERT = {
    "insert_quorum": "auto",
    "insert_quorum_parallel": 0,
    "insert_deduplicate": 0,  # tables fold repeats themselves, and a restored table needs them written
    "deduplicate_insert": "disable",
}
_pack = msgspec.msgpack.Encoder().encode


@contextmanager
def reaching_clickhouse() -> Iterator[None]:
    try:
        yield
    except (ClickHouseError, StreamFailureError) as error:
        raise Unavailable(f"ClickHouse: {error}") from error


def _scheme(setting: str, database: str) -> str:
    try:
        url = urlsplit(setting.strip())
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError
    except ValueError:
        raise InputError(
            "the clickhouse setting: expected https://user:password@host:8443 or http://host:8123,"
            " with the password percent-encoded"
        ) from None
    if url.path.strip("/") not in ("", database):
        raise InputError(
            "the clickhouse setting: name the database in the setting `database`, not in the URL"
        )
    return url.scheme


def open_client(settings: Settings, **session: Any) -> Client:
    """A client on no database yet. Embedded, the caller must hold the store's turn."""
    with reaching_clickhouse():
        if settings.clickhouse:
            return clickhouse_connect.get_client(
                dsn=settings.clickhouse.strip(),
                # Left to itself the client ignores the scheme, and uses TLS only on ports 443 and 8443.
                interface=_scheme(settings.clickhouse, settings.database),
                autogenerate_session_id=False,
                settings=session,
            )
        folder = private_folder(settings.home / "clickhouse")
        return clickhouse_connect.get_client(interface="chdb", path=str(folder), settings=session)


class Database:
    """Safe to share between threads. Failures raise `Unavailable`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.name = settings.database
        self.client = open_client(settings)
        try:
            engine = self.value(
                "SELECT engine FROM system.databases WHERE name = {name:String}", name=self.name
            )
            if engine is None:
                self.command(f"CREATE DATABASE IF NOT EXISTS {self.name}")
            self.replicated = engine == "Replicated"
            if self.replicated:
                with reaching_clickhouse():
                    self.client.set_client_setting("select_sequential_consistency", 1)
            wanted = (
                (_INSERT | (_REPLICATED_INSERT if self.replicated else {})) if settings.clickhouse else {}
            )
            self._insert_settings = {
                name: value
                for name, value in wanted.items()
                if name in self.client.server_settings  # an older server lacks the newest
            }
        except BaseException:
            self.close()
            raise
        self.client.database = self.name

    def close(self) -> None:
        self.client.close()

    def select(self, sql: str, **parameters: Any) -> Sequence[Sequence[Any]]:
        """Values are bound by the server: write `{name:Type}` in the SQL."""
        with reaching_clickhouse():
            return self.client.query(sql, parameters=parameters, column_formats=dict(_BINARY)).result_rows

    def columns(self, sql: str, **parameters: Any) -> Sequence[Sequence[Any]]:
        """As `select`, but by column, which is how the engine sends them. Empty if there are no rows."""
        with reaching_clickhouse():
            found = self.client.query(sql, parameters=parameters, column_formats=dict(_BINARY)).result_columns
        return found if found and len(found[0]) else []

    def value(self, sql: str, **parameters: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.select(sql, **parameters)
        return rows[0][0] if rows else None

    def command(self, sql: str, **parameters: Any) -> None:
        with reaching_clickhouse():
            self.client.command(sql, parameters=parameters)

    def insert(self, table: str, columns: Sequence[str], values: Iterable[Any]) -> None:
        """Insert rows given as one flat series of values, with times in microseconds."""
        if listed := list(values):
            # One array is packed far faster than its items; its header is then cut off.
            block = _pack(listed)[1 if len(listed) < 16 else 3 if len(listed) < 1 << 16 else 5 :]
            with reaching_clickhouse():
                self.client.raw_insert(table, columns, block, self._insert_settings, "MsgPack")
