"""A connection to ClickHouse: a server, or the engine in this process. The SQL is the same."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import clickhouse_connect
import msgspec
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError, StreamFailureError

from execproof.schemas.errors import Unavailable
from execproof.schemas.files import private_folder
from execproof.schemas.settings import Settings

# Columns with these names hold bytes, which must not be read as text.
_BINARY = dict.fromkeys(
    ("salt", "detail", "content", "signature", "statement", "nodes", "receipt", "record"), "bytes"
)
_pack = msgspec.msgpack.Encoder().encode


@contextmanager
def reaching_clickhouse() -> Iterator[None]:
    try:
        yield
    except (ClickHouseError, StreamFailureError) as error:
        raise Unavailable(f"ClickHouse: {error}") from error


def open_client(settings: Settings, **session: Any) -> Client:
    """A client on no database yet. Embedded, the caller must hold the store's turn."""
    with reaching_clickhouse():
        if settings.clickhouse:
            return clickhouse_connect.get_client(
                dsn=settings.clickhouse, autogenerate_session_id=False, settings=session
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
            if not self.value(f"EXISTS DATABASE {self.name}"):
                self.command(f"CREATE DATABASE IF NOT EXISTS {self.name}")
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

    def value(self, sql: str, **parameters: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.select(sql, **parameters)
        return rows[0][0] if rows else None

    def command(self, sql: str, **parameters: Any) -> None:
        with reaching_clickhouse():
            self.client.command(sql, parameters=parameters)

    def insert(self, table: str, columns: Sequence[str], values: Iterable[Any]) -> None:
        """Insert rows given as one flat series of values, with times in microseconds."""
        if block := b"".join(map(_pack, values)):
            with reaching_clickhouse():
                self.client.raw_insert(table, columns, block, fmt="MsgPack")
