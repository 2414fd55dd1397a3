import shutil

import msgspec
import pytest
from evidence import run_agent
from services.chain import Chain
from services.loopback import answering

from execproof.anchoring.anchors import ethereum, ethereum_account
from execproof.anchoring.anchors.base import Level
from execproof.schemas.errors import InputError, Unavailable


@pytest.fixture
def chain(monkeypatch):
    monkeypatch.setattr(ethereum, "POLL_SECONDS", 0)
    with Chain() as started:
        monkeypatch.setenv("ANCHOR_KEY", started.account.key.hex())
        yield started


def connect(chain, confirmations=1, max_fee_gwei=50):
    return ethereum.connect("ethereum", chain.url, "env:ANCHOR_KEY", confirmations, max_fee_gwei)


def mined(chain, attestation):
    return chain.web3.eth.get_transaction(attestation.reference.split()[0])


def send_something_else(chain):
    eth, address = chain.web3.eth, chain.account.address
    fields = {"to": address, "gas": 21_000, "gasPrice": 10**10, "nonce": eth.get_transaction_count(address)}
    eth.send_raw_transaction(chain.account.sign_transaction(fields).raw_transaction)


def interrupt(chain, monkeypatch, log, anchor, size):
    """Submit for one round only, as a worker does that is stopped while it waits."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ethereum, "sleep", lambda seconds: (_ for _ in ()).throw(KeyboardInterrupt))
        log.anchor(anchor, size)


def test_each_checkpoint_is_one_transaction_and_rewrites_are_caught(chain, log):
    send_something_else(chain)
    anchor = connect(chain)
    attestation = [log.anchor(anchor, size) for size in (2, 5, 5)][-1]
    assert (attestation.level, attestation.time) == (Level.SIGNED, None)
    transaction = mined(chain, attestation)
    assert (transaction["input"].decode(), transaction["value"], transaction["nonce"]) == (log.note(), 0, 2)
    assert transaction["gas"] >= 21_000 + 40 * len(transaction["input"])
    chain.pruned = True
    assert log.read_back(anchor, 5)[2:] == (Level.WITNESSED, 5, 2, None)
    log.assert_rewrites_are_caught(anchor)


def test_deleting_the_journal_hides_no_transaction(chain, log):
    anchor = connect(chain)
    log.anchor(anchor, 4)
    send_something_else(chain)
    chain.tester.mine_blocks(9)
    log.resize(3)
    log.anchor(anchor, 8)
    shutil.rmtree(log.view.folder)
    assert "another root at size 4" in log.read_back(anchor, 8).meaning
    chain.pruned = True
    reading = log.read_back(anchor, 8)
    assert isinstance(reading.error, Unavailable)
    assert "archive node" in reading.meaning


def test_a_receipt_waits_for_confirmations_and_a_restart_does_not_pay_again(chain, log, monkeypatch):
    anchor = connect(chain, confirmations=4)
    interrupt(chain, monkeypatch, log, anchor, 1)
    monkeypatch.setattr(ethereum, "sleep", lambda seconds: chain.tester.mine_blocks(1))
    assert chain.web3.eth.block_number < 3
    block = mined(chain, log.anchor(anchor, 1))["blockNumber"]
    assert (chain.web3.eth.block_number - block, len(chain.offers)) == (3, 1)


def test_other_use_of_the_account_while_waiting_does_not_pay_again(chain, log, monkeypatch):
    monkeypatch.setattr(ethereum, "sleep", lambda seconds: send_something_else(chain))
    log.anchor(connect(chain, confirmations=4), 1)
    assert len(chain.offers) == 1


def test_a_transaction_lost_in_a_reorganization_is_sent_again(chain, log, monkeypatch):
    anchor, snapshots = connect(chain, confirmations=2), [chain.tester.take_snapshot()]

    def advance(seconds):
        if snapshots:
            chain.tester.revert_to_snapshot(snapshots.pop())
        chain.tester.mine_blocks(1)

    monkeypatch.setattr(ethereum, "sleep", advance)
    attestation = log.anchor(anchor, 1)
    assert [offer["nonce"] for offer in chain.offers] == [0, 0]
    assert f"in block {mined(chain, attestation)['blockNumber']} " in attestation.reference


def test_a_stuck_transaction_is_outbid_under_the_same_nonce_up_to_the_limit(chain, log, monkeypatch):
    monkeypatch.setattr(ethereum_account, "OUTBID_AFTER_SECONDS", 0)
    chain.least_tip = 2 * 10**9
    log.anchor(connect(chain), 1)
    assert len(chain.offers) > 2
    assert {offer["nonce"] for offer in chain.offers} == {0}
    chain.least_tip = 10**12
    with pytest.raises(Unavailable, match="above this anchor's limit of 4"):
        log.anchor(connect(chain, max_fee_gwei=4), 2)
    assert all(offer["maxFeePerGas"] <= 4 * 10**9 for offer in chain.offers if offer["nonce"] == 1)


@pytest.mark.parametrize("older_wins", [False, True])
def test_a_newer_checkpoint_replaces_or_follows_one_left_waiting(chain, log, monkeypatch, older_wins):
    anchor, chain.least_tip = connect(chain), 10**12
    interrupt(chain, monkeypatch, log, anchor, 1)
    interrupt(chain, monkeypatch, log, anchor, 1)
    assert len(chain.offers) == 1
    chain.least_tip = 0
    if older_wins:
        chain.before = lambda method: method == "eth_sendRawTransaction" and 0 in chain.pool and chain.mine(0)
    transaction = mined(chain, log.anchor(anchor, 2))
    assert (transaction["input"].decode(), transaction["nonce"]) == (log.note(), int(older_wins))


def test_misconfiguration_is_named_and_no_secret_is_shown(chain, log, monkeypatch):
    anchor = connect(chain)
    other_chain = msgspec.structs.replace(anchor, pin=msgspec.structs.replace(anchor.pin, chain_id=1))
    with pytest.raises(Unavailable, match="serves chain"):
        log.anchor(other_chain, 1)
    with pytest.raises(InputError, match="env:NAME"):
        ethereum.connect("ethereum", chain.url, chain.account.key.hex(), 1, 50)
    for answer in [(401, b""), (200, b"<html>"), (200, b"{}"), (200, b"[]")]:
        with answering(lambda body, answer=answer: answer) as url, pytest.raises(Unavailable) as refused:
            ethereum.connect("ethereum", url + "/v3/hunter2", "env:ANCHOR_KEY", 1, 50)
        assert "hunter2" not in str(refused.value)
    monkeypatch.setenv("ANCHOR_KEY", "hunter2")
    with pytest.raises(InputError, match=r"^env:ANCHOR_KEY does not hold a private key of 64 hex digits$"):
        connect(chain)
    monkeypatch.setenv("ANCHOR_KEY", "07" * 32)
    with pytest.raises(InputError, match="is not the key of"):
        log.anchor(anchor, 1)
    with pytest.raises(Unavailable, match="balance"):
        log.anchor(connect(chain), 1)


def test_loading_the_client_leaves_deep_json_an_error_rather_than_a_crash():
    program = """
        from execproof.anchoring.anchors import ethereum
        from execproof.schemas.events import JSON, Event
        ethereum._load_web3()
        print(len(Event(b"", b"", 0, 0, "", "", "", "", JSON, b"salt", b"", b"[" * 500_000).value()))
    """
    assert run_agent(program) == "500000"
