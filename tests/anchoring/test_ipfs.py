import httpx
import pytest
from services.anchor_peers import kubo
from services.loopback import answering
from simulated_log import SimulatedLog

from execproof.anchoring.anchors import ipfs
from execproof.anchoring.anchors.base import Level
from execproof.schemas.errors import EvidenceError, Unavailable


@pytest.fixture(scope="module")
def anchor(tmp_path_factory):
    with kubo(tmp_path_factory.mktemp("kubo")) as url:
        yield ipfs.connect("ipfs", url)


def call(anchor, command, **params):
    return httpx.post(f"{anchor.url}/api/v0/{command}", params=params, timeout=60).raise_for_status().text


@pytest.mark.peers
def test_kubo_keeps_checkpoints_under_the_address_in_the_receipt(anchor, log, tmp_path):
    SimulatedLog(tmp_path).anchor(anchor, 50)
    assert log.read_back(anchor)[2:] == (Level.SIGNED, 0, 0, None)
    attestation = [log.anchor(anchor, size) for size in (2, 5, 5)][-1]
    assert (attestation.level, attestation.time) == (Level.SIGNED, None)
    call(anchor, "repo/gc")
    assert call(anchor, "block/get", arg=attestation.reference) == log.note()
    assert log.read_back(anchor, 5)[2:] == (Level.SIGNED, 5, 2, None)
    log.assert_rewrites_are_caught(anchor)


@pytest.mark.peers
def test_an_unpinned_checkpoint_could_not_be_checked(anchor, log):
    call(anchor, "pin/rm", arg=log.anchor(anchor, 3).reference)
    reading = log.read_back(anchor, 3)
    assert isinstance(reading.error, Unavailable)
    assert "no longer holds" in reading.meaning


def test_the_address_is_recomputed_offline(log):
    assert ipfs.content_id(b"hello") == "bafkreibm6jg3ux5qumhcn2b3flc3tyu6dmlb4xa7u5bf44yegnrjhc4yeq"
    with pytest.raises(EvidenceError, match="not that of this checkpoint"):
        ipfs.IpfsPin("ipfs").check(ipfs.content_id(log.resize(1).encode()).encode(), log.resize(2))


@pytest.mark.parametrize("answer", [(200, b"<html>"), (200, b'{"Message": "broken"}'), (403, b"no")])
def test_another_kind_of_server_is_unavailable(log, answer):
    with answering(lambda body: answer) as url:
        anchor = ipfs.IpfsAnchor(ipfs.IpfsPin("ipfs"), url)
        assert isinstance(log.read_back(anchor).error, Unavailable)
        with pytest.raises(Unavailable):
            log.anchor(anchor, 1)
