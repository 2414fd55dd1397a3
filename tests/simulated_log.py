"""A log in memory that can grow, be rolled back and fork, for testing anchors."""

import secrets

from execproof.anchoring.anchors.base import Log
from execproof.anchoring.anchors.history import read_back
from execproof.anchoring.anchors.receipts import check_receipt, write_receipt
from execproof.anchoring.checkpoint import Checkpoint, sign_checkpoint, verifier_key
from execproof.anchoring.merkle import Tree, leaf_hash
from execproof.schemas.errors import EvidenceError
from execproof.schemas.keys import SigningKey


class SimulatedLog:
    def __init__(self, folder):
        self.key, self.leaves = SigningKey(secrets.token_bytes(32)), []
        origin = f"example.com/{secrets.token_hex(4)}"
        self.verifier_key = verifier_key(origin, self.key.public)
        self.view = Log(
            origin, self.key.public, self.note, lambda nodes: Tree(self.leaves).read(nodes), folder
        )

    def note(self):
        return sign_checkpoint(
            Checkpoint(self.view.origin, len(self.leaves), Tree(self.leaves).root()), self.key
        )

    def resize(self, size):
        """New leaves are random, so shrinking and then growing is a fork."""
        self.leaves[size:] = []
        self.leaves += [leaf_hash(secrets.token_bytes(8)) for _ in range(size - len(self.leaves))]
        return self.note()

    def anchor(self, anchor, size):
        """Resize, submit, and return what the receipt attests offline."""
        note = self.resize(size)
        receipt = write_receipt(anchor.pin, anchor.submit(note, self.view), note, self.key)
        return check_receipt(receipt, note, [anchor.pin], [self.key.public])

    def read_back(self, anchor, receipted=0):
        return read_back(anchor, self.view, receipted)

    def assert_rewrites_are_caught(self, anchor):
        """The anchor holds the present size."""
        size = len(self.leaves)
        for new_size, fault in [
            (size - 1, "rolled back"),
            (0, "rolled back"),
            (size, "forked"),
            (size + 3, "forked"),
        ]:
            self.resize(new_size)
            reading = self.read_back(anchor)
            assert isinstance(reading.error, EvidenceError), reading
            assert fault in reading.meaning
            assert str(reading.level) == "signed"
