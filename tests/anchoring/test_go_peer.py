import json
import os
import subprocess
from base64 import b64encode
from pathlib import Path

import pytest

from execproof.anchoring import merkle

pytestmark = pytest.mark.peers

MODULE = Path(__file__).parent.parent / "peers" / "gotlog"
SIZES = range(1, 41)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("go") / "gotlog.test"
    subprocess.run(["go", "test", "-c", "-o", path], cwd=MODULE, check=True)
    return path


@pytest.fixture
def evidence(log):
    leaves = [b"entry %d" % index for index in range(SIZES[-1])]
    log.leaves = list(map(merkle.leaf_hash, leaves))
    read = merkle.Tree(log.leaves).read
    trees = [
        {
            "Note": log.resize(size),
            "Inclusion": {index: merkle.prove_inclusion(index, size, read) for index in range(size)},
            "Consistency": {old: merkle.prove_consistency(old, size, read) for old in range(1, size + 1)},
        }
        for size in reversed(SIZES)
    ]
    return {"Key": log.verifier_key, "Leaves": leaves, "Trees": trees[::-1]}


def judge(program, evidence, folder):
    file = folder / "evidence.json"
    file.write_text(json.dumps(evidence, default=lambda raw: b64encode(raw).decode()))
    return subprocess.run(
        [program, "-test.v"], env=os.environ | {"EVIDENCE": str(file)}, capture_output=True, text=True
    )


def test_go_accepts_our_checkpoints_and_proofs(program, evidence, tmp_path):
    done = judge(program, evidence, tmp_path)
    assert done.returncode == 0, done.stdout
    assert f"accepted {len(SIZES)} checkpoints and {2 * sum(SIZES)} proofs" in done.stdout


@pytest.mark.parametrize("part", ["checkpoint", "inclusion", "consistency"])
def test_go_refuses_altered_evidence(program, evidence, tmp_path, part):
    tree = evidence["Trees"][20]
    if part == "checkpoint":
        tree["Note"] = tree["Note"].replace("\n21\n", "\n22\n")
    else:
        tree[part.title()][7][1] = bytes(32)
    done = judge(program, evidence, tmp_path)
    assert done.returncode == 1
    assert f"{part}: " in done.stdout
