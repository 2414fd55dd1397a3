"""The sequencer: gives entries their places in the log, and signs checkpoints.

Two different trees of one size must never be signed. Leaves depend only on the order and content of
their records, so even a stale sequencer builds the same tree. Rows are synced before a checkpoint is
signed, and the home remembers the largest checkpoint, so a store that was rolled back is not extended.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path

from execproof.anchoring.checkpoint import Checkpoint, parse_checkpoint, sign_checkpoint
from execproof.anchoring.merkle import Frontier, leaf_hash, root_at
from execproof.anchoring.trust import authentic
from execproof.schemas.entries import Entry, Erasure, Seal, Statement, leaf_data
from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.files import write_whole
from execproof.schemas.keys import Keyring, PublicKey, SigningKey
from execproof.schemas.settings import Settings
from execproof.schemas.stored import LogRow
from execproof.sinks.store import Store

_PAGE = 10_000
_REMEMBERED = 10_000

# The latest entries that this process signed and has not logged. Its sequencer need not check them.
_signed_here: OrderedDict[Entry, bool] = OrderedDict()


def log_origin(settings: Settings) -> str:
    return Keyring(settings.home).origin(settings.topic_prefix if settings.kafka else None)


def last_signed_file(settings: Settings) -> Path:
    """Where the home keeps the largest checkpoint that it signed for this log."""
    return settings.home / "checkpoints" / sha256(log_origin(settings).encode()).hexdigest()[:16]


def read_erasures(store: Store, keyring: Keyring, start: int = 0) -> Iterator[tuple[LogRow, Erasure]]:
    keys = keyring.log_keys()
    for row in store.log_rows("idx >= {start:UInt64} AND kind = 'erasure'", start=start):
        if isinstance(erasure := authentic(row.index, row.entry, keys), Erasure):
            yield row, erasure


def sign_entries(statements: Iterable[Statement], key: SigningKey) -> list[Entry]:
    entries = [Entry.sign(statement, key) for statement in statements]
    for entry in entries:
        _signed_here[entry] = True
        if len(_signed_here) > _REMEMBERED:
            _signed_here.popitem(last=False)
    return entries


def _statement(row: LogRow, keys: Mapping[str, PublicKey]) -> Statement | None:
    key = keys.get(row.entry.key_id)
    if key and key.until is None and _signed_here.pop(row.entry, False):
        return row.entry.read()
    return authentic(row.index, row.entry, keys)


class Sequencer:
    """Resumes from the store. After an exception, make a new one."""

    def __init__(
        self, settings: Settings, store: Store, on_critical: Callable[[], None] = lambda: None
    ) -> None:
        self._store = store
        self._on_critical = on_critical
        self._replayable = bool(settings.kafka)
        self._keyring = Keyring(settings.home)
        self._origin = log_origin(settings)
        self._memory = last_signed_file(settings)
        self._signed: Checkpoint | None = None
        self._tree = Frontier.load(store.log_size(), store.read_nodes)
        self.next_offset = self._logged = 0
        for row in store.log_rows("idx = {last:Int64}", last=self._tree.size - 1):
            self.next_offset, self._logged = row.offset + 1, row.logged
        latest = store.latest_checkpoint()
        if latest and (origin := parse_checkpoint(latest.note).origin) != self._origin:
            raise InputError(
                f"database {store.name} holds the log {origin}, but this home signs {self._origin};"
                " give every worker the same keys folder and topic prefix"
            )
        if not self._replayable:
            self._extends_last_signed()
        self._finish_interrupted(latest.size if latest else 0)

    def append(self, records: Sequence[tuple[int, int, Entry]]) -> None:
        """Log `(offset, time, entry)` records."""
        rows = []
        for offset, time, entry in records:
            if offset >= self.next_offset:
                self.next_offset, self._logged = offset + 1, max(self._logged, time)
                index = self._tree.size
                nodes = self._tree.append(leaf_hash(leaf_data(self._logged, entry.digest())))
                rows.append(LogRow(index, offset, self._logged, entry, b"".join(nodes)))
        if rows:
            self._store.add_log_rows(rows)
            critical = self._show_seals(rows)
            self._sign()
            if critical:
                self._on_critical()

    def _finish_interrupted(self, start: int) -> None:
        """A checkpoint is written last, so the rows after the latest one may be half done."""
        for page in range(start, self._tree.size, _PAGE):
            self._show_seals(self._store.log_rows("idx >= {page:UInt64}", _PAGE, page=page))
        if start < self._tree.size:
            self._sign()

    def _show_seals(self, rows: Sequence[LogRow]) -> bool:
        keys = self._keyring.log_keys()
        seals = [(row.index, seal) for row in rows if isinstance(seal := _statement(row, keys), Seal)]
        self._store.mark_sealed(seals)
        return any(seal.critical for _, seal in seals)

    def _sign(self) -> None:
        if self._extends_last_signed():
            checkpoint = Checkpoint(self._origin, self._tree.size, self._tree.root())
            note = sign_checkpoint(checkpoint, self._keyring.log_key())
            write_whole(self._memory, note.encode())
            self._signed = checkpoint
            self._store.add_checkpoint(checkpoint.size, note)

    def _extends_last_signed(self) -> bool:
        """False while a replay of the topic has not yet come as far."""
        if not self._memory.exists():
            return True
        last = parse_checkpoint(self._memory.read_text("utf-8"))
        if last.size > self._tree.size and self._replayable:
            return False
        if last.size > self._tree.size or (
            last != self._signed and root_at(last.size, self._store.read_nodes) != last.root
        ):
            raise EvidenceError(
                f"the log was rolled back or forked: its {self._tree.size} entries do not extend the"
                f" checkpoint of {last.size} in {self._memory}. Restore the store, or start a new home"
            )
        return True
