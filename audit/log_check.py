"""Checking the stored log: every entry and node, every checkpoint, and every receipt."""

from collections.abc import Iterator

from execproof.anchoring.anchors.base import Attestation
from execproof.anchoring.anchors.receipts import check_receipt
from execproof.anchoring.checkpoint import Checkpoint, verify_checkpoint
from execproof.anchoring.merkle import Frontier, leaf_hash, root_at
from execproof.anchoring.trust import Trust, authentic
from execproof.audit.store_report import Covered
from execproof.schemas.entries import Statement, leaf_data
from execproof.schemas.errors import EvidenceError
from execproof.schemas.keys import LOG, Keyring
from execproof.schemas.stored import LogRow, StoredReceipt
from execproof.sinks.store import Store

PAGE = 5000


def check_since(store: Store, since: Checkpoint, size: int) -> None:
    """Raise unless the log's first `size` entries extend a checkpoint that was kept elsewhere."""
    if since.size > size:
        raise EvidenceError(f"the log was rolled back: it had size {since.size}, and now has {size}")
    if root_at(since.size, store.read_nodes) != since.root:
        raise EvidenceError(f"the log was forked: it had another root at size {since.size}")


class LogCheck:
    """Exhaust `entries`. `anchored` then holds each anchor's newest receipt, by name."""

    def __init__(self, store: Store, trust: Trust) -> None:
        self.checkpoints = 0
        self.anchored: dict[str, Covered] = {}
        self._store = store
        self._trust = trust
        self._keys = Keyring(store.settings.home).quickened(LOG, trust.keys_of(LOG))

    def entries(self, size: int) -> Iterator[tuple[LogRow, Statement | None]]:
        """The first `size` entries, each with its statement unless it is a stray."""
        tree, logged = Frontier(), 0
        self._check_checkpoints({0: tree.root()})
        while tree.size < size:
            start, stop = tree.size, min(tree.size + PAGE, size)
            rows = self._store.log_rows(
                "idx >= {start:UInt64} AND idx < {stop:UInt64}", start=start, stop=stop
            )
            signed = self._signed_sizes(start, stop)
            roots = {}
            for row in rows:
                if row.index != tree.size:
                    break
                if row.logged < logged:
                    raise EvidenceError(f"the log's entry {row.index} is dated before the one it follows")
                logged = row.logged
                if b"".join(tree.append(leaf_hash(leaf_data(logged, row.entry.digest())))) != row.nodes:
                    raise EvidenceError(f"the log's entry {row.index} was changed: its hashes do not match")
                if tree.size in signed:
                    roots[tree.size] = tree.root()
            if tree.size < stop:
                raise EvidenceError(f"the log's entry {tree.size} is missing")
            self._check_checkpoints(roots)
            for row in rows:
                yield row, authentic(row.index, row.entry, self._keys)

    def _signed_sizes(self, start: int, stop: int) -> set[int]:
        among = "WHERE size > {start:UInt64} AND size <= {stop:UInt64}"
        query = f"SELECT size FROM checkpoint_rows {among} UNION ALL SELECT size FROM receipt_rows {among}"
        return {row[0] for row in self._store.select(query, start=start, stop=stop)}

    def _check_checkpoints(self, roots: dict[int, bytes]) -> None:
        if not roots:
            return
        among = "size IN {sizes:Array(UInt64)}"
        receipts = self._store.receipts(among, sizes=list(roots))  # first: each follows its checkpoint
        notes: dict[int, list[str]] = {}
        for stored in reversed(self._store.checkpoints(among, sizes=list(roots))):
            checkpoint = verify_checkpoint(stored.note, self._trust.origin, self._keys.values(), sole=True)
            if (checkpoint.size, checkpoint.root) != (stored.size, roots[stored.size]):
                raise EvidenceError(
                    f"the log was changed or forked: its first {stored.size} entries are not those"
                    " of the signed checkpoint"
                )
            notes.setdefault(stored.size, []).append(stored.note)
            self.checkpoints += 1
        for receipt in reversed(receipts):
            attestation = attest(receipt, notes.get(receipt.size, []), self._trust)[1]
            self.anchored[receipt.anchor] = Covered(receipt.size, attestation)


def attest(receipt: StoredReceipt, notes: list[str], trust: Trust) -> tuple[str, Attestation]:
    """Which of the notes of its size a receipt is for, and what it proves. Two keys may sign one size."""
    failure = EvidenceError(f"the checkpoint of size {receipt.size}, which was anchored, is missing")
    for note in notes:
        try:
            attestation = check_receipt(receipt.receipt, note, trust.anchors, trust.keys_of(LOG).values())
        except EvidenceError as error:
            failure = error
            continue
        if (attestation.anchor, attestation.kind) != (receipt.anchor, receipt.kind):
            raise EvidenceError(f"the receipt for size {receipt.size} is stored under another anchor's name")
        return note, attestation
    raise failure
