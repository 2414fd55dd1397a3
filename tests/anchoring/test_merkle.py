import json
from base64 import b64decode
from hashlib import sha256

import pytest

from execproof.anchoring import merkle
from execproof.schemas.errors import EvidenceError

LEAVES = [merkle.leaf_hash(b"%d" % number) for number in range(70)]
TREE = merkle.Tree(LEAVES)


def plain_root(leaves):
    """The recursive definition in RFC 6962, section 2.1."""
    if len(leaves) <= 1:
        return leaves[0] if leaves else sha256().digest()
    half = 1 << (len(leaves) - 1).bit_length() - 1
    return sha256(b"\1" + plain_root(leaves[:half]) + plain_root(leaves[half:])).digest()


ROOTS = [plain_root(LEAVES[:size]) for size in range(len(LEAVES) + 1)]


def holds(check, *arguments):
    try:
        check(*arguments)
    except EvidenceError:
        return False
    return True


def tampered(proof):
    yield [*proof, LEAVES[0]]
    for place, node in enumerate(proof):
        yield [*proof[:place], bytes([node[0] ^ 1]) + node[1:], *proof[place + 1 :]]
        yield proof[:place] + proof[place + 1 :]


def vectors(shared, name):
    cases = json.loads((shared / "data/merkle" / name).read_text())["cases"]
    assert len(cases) == 98
    return [(case, [b64decode(node) for node in case["proof"] or []]) for case in cases]


def test_published_inclusion_vectors(shared):
    for case, proof in vectors(shared, "inclusion.json"):
        leaf, root = b64decode(case["leafHash"]), b64decode(case["root"])
        accepted = holds(merkle.check_inclusion, leaf, case["leafIdx"], case["treeSize"], proof, root)
        assert accepted != case["wantErr"], case["file"]


def test_published_consistency_vectors(shared):
    for case, proof in vectors(shared, "consistency.json"):
        roots = b64decode(case["root1"]), b64decode(case["root2"])
        accepted = holds(merkle.check_consistency, case["size1"], case["size2"], proof, *roots)
        assert accepted != case["wantErr"], case["file"]


def test_a_frontier_gives_every_root_and_node_and_resumes_from_stored_nodes():
    frontier = merkle.Frontier()
    assert frontier.root() == ROOTS[0] == merkle.Tree([]).root()
    for index, leaf in enumerate(LEAVES):
        assert merkle.Frontier.load(index, TREE.read).hashes == frontier.hashes
        completed = frontier.append(leaf)
        assert completed == TREE.read([(level, index >> level) for level in range(len(completed))])
        assert frontier.root() == ROOTS[index + 1] == merkle.root_at(index + 1, TREE.read)


def test_a_frontier_is_the_same_however_many_leaves_it_takes_at_once():
    for size in range(len(LEAVES) + 1):
        for start in range(size + 1):
            frontier = merkle.Frontier.load(start, TREE.read)
            frontier.extend(LEAVES[start:size])
            assert (frontier.size, frontier.root()) == (size, ROOTS[size])


def test_every_leaf_of_every_small_tree_is_proved_and_no_altered_proof_passes():
    for size in range(1, len(LEAVES) + 1):
        for index in range(size):
            proof = merkle.prove_inclusion(index, size, TREE.read)
            merkle.check_inclusion(LEAVES[index], index, size, proof, ROOTS[size])
            assert not holds(merkle.check_inclusion, LEAVES[index], index ^ 1, size, proof, ROOTS[size])
            for wrong in tampered(proof):
                assert not holds(merkle.check_inclusion, LEAVES[index], index, size, wrong, ROOTS[size])


def test_every_small_tree_extends_its_prefixes_and_no_altered_proof_passes():
    for new in range(1, len(LEAVES) + 1):
        for old in range(1, new + 1):
            proof = merkle.prove_consistency(old, new, TREE.read)
            merkle.check_consistency(old, new, proof, ROOTS[old], ROOTS[new])
            assert not holds(merkle.check_consistency, old, new, proof, ROOTS[old - 1], ROOTS[new])
            assert not holds(merkle.check_consistency, old, new, proof, ROOTS[old], ROOTS[new - 1])
            for wrong in tampered(proof):
                assert not holds(merkle.check_consistency, old, new, wrong, ROOTS[old], ROOTS[new])


def test_a_proof_reads_storage_once():
    calls = []

    def read(nodes):
        calls.append(nodes)
        return TREE.read(nodes)

    merkle.prove_inclusion(5, 63, read)
    merkle.prove_consistency(5, 63, read)
    assert len(calls) == 2


def test_impossible_requests_are_refused():
    with pytest.raises(ValueError, match="no leaf 3"):
        merkle.prove_inclusion(3, 3, TREE.read)
    with pytest.raises(ValueError, match="cannot grow"):
        merkle.prove_consistency(4, 3, TREE.read)
    with pytest.raises(ValueError, match="frontier"):
        merkle.Frontier(3, LEAVES[:1])
