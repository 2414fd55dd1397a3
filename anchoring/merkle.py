"""Merkle trees as in RFC 6962, section 2.1, with the proof checks of RFC 9162, section 2.1.

A node is named (level, index): the perfect subtree over leaves [index << level, (index + 1) << level).
A node never changes once it is complete, so a log can store them and prove anything from O(log n) reads.
Asking for a proof that cannot exist is the caller's bug (ValueError); a proof that does not hold is
an EvidenceError.
"""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import islice

from execproof.schemas.errors import EvidenceError

HASH_SIZE = 32
EMPTY_ROOT = sha256().digest()
_LEAF, _NODE = sha256(b"\0"), sha256(b"\1")  # OpenSSL copies a hash faster than it starts one

NodeReader = Callable[[Sequence[tuple[int, int]]], Sequence[bytes]]
"""Returns the hashes of the given (level, index) nodes, in order. Called once for each proof."""


def leaf_hash(data: bytes) -> bytes:
    digest = _LEAF.copy()
    digest.update(data)
    return digest.digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    digest = _NODE.copy()
    digest.update(left + right)
    return digest.digest()


class Frontier:
    """The right edge of a growing tree: one hash for each set bit of `size`, largest subtree first."""

    __slots__ = ("hashes", "size")

    def __init__(self, size: int = 0, hashes: Iterable[bytes] = ()) -> None:
        self.size = size
        self.hashes = list(hashes)
        if size < 0 or len(self.hashes) != size.bit_count():
            raise ValueError(f"{len(self.hashes)} hashes are not the frontier of {size} leaves")

    @classmethod
    def load(cls, size: int, read: NodeReader) -> "Frontier":
        return cls(size, read(_nodes(0, size)) if size else ())

    def append(self, leaf_hash: bytes) -> list[bytes]:
        """Add leaf number n. Item `level` of the result is the new node (level, n >> level)."""
        return [nodes[0] for nodes in self.extend([leaf_hash])]

    def extend(self, leaf_hashes: Iterable[bytes]) -> list[list[bytes]]:
        """Add leaves. Item `level` of the result holds the new nodes of that level."""
        nodes, levels, edge = list(leaf_hashes), [], []
        before, self.size = self.size, self.size + len(nodes)
        while nodes:
            levels.append(nodes)
            if before & 1:
                nodes = [self.hashes.pop(), *nodes]
            if len(nodes) & 1:
                edge.append(nodes[-1])
            nodes = list(map(node_hash, nodes[::2], nodes[1::2]))
            before >>= 1
        self.hashes += reversed(edge)
        return levels

    def root(self) -> bytes:
        return _fold(self.hashes) if self.size else EMPTY_ROOT


class Tree:
    """A whole tree in memory."""

    def __init__(self, leaf_hashes: Iterable[bytes]) -> None:
        frontier = Frontier()
        self._levels = frontier.extend(leaf_hashes)
        self.size = frontier.size

    def read(self, nodes: Sequence[tuple[int, int]]) -> list[bytes]:
        return [self._levels[level][index] for level, index in nodes]

    def root(self) -> bytes:
        return root_at(self.size, self.read)


def root_at(size: int, read: NodeReader) -> bytes:
    """The root that the tree had with `size` leaves."""
    return Frontier.load(size, read).root()


def roots_at(sizes: Sequence[int], read: NodeReader) -> list[bytes]:
    """Many earlier roots from one read."""
    roots = iter(_hash_ranges([(0, size) for size in sizes if size], read))
    return [next(roots) if size else EMPTY_ROOT for size in sizes]


def prove_inclusion(index: int, size: int, read: NodeReader) -> list[bytes]:
    """The audit path of section 2.1.1, the leaf's sibling first."""
    if not 0 <= index < size:
        raise ValueError(f"a tree of {size} leaves has no leaf {index}")
    return _hash_ranges(_siblings(index, size), read)


def check_inclusion(leaf_hash: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes) -> None:
    if not 0 <= index < size:
        raise EvidenceError(f"a tree of {size} leaves has no leaf {index}")
    siblings = _siblings(index, size)
    _check_shape("inclusion", [leaf_hash, *proof], len(siblings) + 1)
    node = leaf_hash
    for (start, _), sibling in zip(siblings, proof, strict=True):
        node = node_hash(node, sibling) if start > index else node_hash(sibling, node)
    if node != root:
        raise EvidenceError(f"the inclusion proof of leaf {index} does not lead to the root of size {size}")


def prove_consistency(old: int, new: int, read: NodeReader) -> list[bytes]:
    """The proof of section 2.1.2. It is empty from size 0, which is what a witness expects."""
    if not 0 <= old <= new:
        raise ValueError(f"a tree cannot grow from {old} to {new} leaves")
    return _hash_ranges(_consistency_ranges(old, new), read) if 0 < old < new else []


def check_consistency(old: int, new: int, proof: Sequence[bytes], old_root: bytes, new_root: bytes) -> None:
    """Raise unless the new tree starts with the old one. Size 0 is refused: it would prove nothing."""
    if not 0 < old <= new:
        raise EvidenceError(f"there is no consistency proof from size {old} to size {new}")
    ranges = _consistency_ranges(old, new) if old < new else []
    _check_shape("consistency", proof, len(ranges))
    before = after = old_root
    for (start, end), node in zip(ranges, proof, strict=True):
        if end == old:
            before = after = node
        elif start >= old:
            after = node_hash(after, node)
        else:
            before, after = node_hash(node, before), node_hash(node, after)
    if before != old_root or after != new_root:
        raise EvidenceError(f"the tree of size {new} does not extend the tree of size {old}")


def _siblings(index: int, size: int) -> list[tuple[int, int]]:
    """The leaf ranges [start, end) beside the path from a leaf up to the root."""
    ranges = []
    for level in range((size - 1).bit_length()):
        start = ((index >> level) ^ 1) << level
        if start < size:
            ranges.append((start, min(start + (1 << level), size)))
    return ranges


def _consistency_ranges(old: int, new: int) -> list[tuple[int, int]]:
    """The old tree's last node, unless that is its root, and then the ranges beside its path."""
    width = old & -old
    beside = [(start, end) for start, end in _siblings(old - 1, new) if not old - width <= start < old]
    return beside if width == old else [(old - width, old), *beside]


def _nodes(start: int, end: int) -> list[tuple[int, int]]:
    """The perfect subtrees that cover an aligned range of leaves, from the left."""
    nodes = []
    while start < end:
        level = (end - start).bit_length() - 1
        nodes.append((level, start >> level))
        start += 1 << level
    return nodes


def _hash_ranges(ranges: Sequence[tuple[int, int]], read: NodeReader) -> list[bytes]:
    if not ranges:
        return []
    covers = [_nodes(start, end) for start, end in ranges]
    hashes = iter(read([node for cover in covers for node in cover]))
    return [_fold(list(islice(hashes, len(cover)))) for cover in covers]


def _fold(hashes: Sequence[bytes]) -> bytes:
    node = hashes[-1]
    for left in hashes[-2::-1]:
        node = node_hash(left, node)
    return node


def _check_shape(kind: str, hashes: Sequence[bytes], count: int) -> None:
    if len(hashes) != count:
        raise EvidenceError(f"the {kind} proof is too {'long' if len(hashes) > count else 'short'}")
    if any(len(node) != HASH_SIZE for node in hashes):
        raise EvidenceError(f"the {kind} proof holds a hash that is not {HASH_SIZE} bytes")
