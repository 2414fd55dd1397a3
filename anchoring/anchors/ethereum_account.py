"""One account's transactions, by nonce: offering, outbidding a stuck offer, and finding what was mined.

Each offer is written to a journal before it is sent, so a restart neither pays twice nor queues behind
a stuck transaction. The journal only gives hints: what counts is read from the chain.
"""

import time
from bisect import bisect_right
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from eth_account.signers.local import LocalAccount
from eth_typing import HexStr
from web3 import Web3
from web3.exceptions import TransactionNotFound, Web3RPCError
from web3.types import TxData

from execproof.anchoring.anchors.base import read_saved
from execproof.schemas.errors import Unavailable
from execproof.schemas.files import write_whole

OUTBID_AFTER_SECONDS = 120.0


class Sent(NamedTuple):
    hash: str
    block: int
    data: bytes


class _Offer(msgspec.Struct):
    hash: str
    data: bytes
    max_fee: int
    tip: int
    time: float


class _Journal(msgspec.Struct):
    version: Literal[1]
    offers: list[_Offer]


class Account:
    def __init__(self, web3: Web3, address: str, folder: Path) -> None:
        self._eth = web3.eth
        self._address = Web3.to_checksum_address(address)
        self._folder = folder

    def next_nonce(self) -> int:
        """Of mined transactions only, so that a pending one is replaced rather than waited for."""
        return self._eth.get_transaction_count(self._address, "latest")

    def depth(self, sent: Sent) -> int:
        return self._eth.block_number - sent.block + 1

    def has_offered(self, nonce: int, data: bytes) -> bool:
        return any(offer.data == data for offer in self._offers(nonce))

    def offer(self, nonce: int, data: bytes, signer: LocalAccount, fee_cap: int) -> None:
        """Send `data` under this nonce, unless a recent offer that the node knows is still waiting."""
        offers = self._offers(nonce)
        waiting = next((offer for offer in reversed(offers) if self._look_up(offer.hash)), None)
        if waiting and waiting.data == data and time.time() - waiting.time < OUTBID_AFTER_SECONDS:
            return
        max_fee, tip = self._fees(waiting, fee_cap)
        # Nodes charge up to 40 gas for a byte of data (EIP-7623); an estimate covers chains that ask more.
        estimate = self._eth.estimate_gas({"from": self._address, "to": self._address, "data": data})
        signed = signer.sign_transaction(
            {
                "chainId": self._eth.chain_id,
                "nonce": nonce,
                "to": self._address,
                "value": 0,
                "data": data,
                "gas": max(estimate, 21_000 + 40 * len(data)) * 5 // 4,
                "maxFeePerGas": max_fee,
                "maxPriorityFeePerGas": tip,
            }
        )
        offer = _Offer(signed.hash.to_0x_hex(), data, max_fee, tip, time.time())
        self._save(nonce, [*offers, offer])
        try:
            self._eth.send_raw_transaction(signed.raw_transaction)
        except Web3RPCError:
            if not self._look_up(offer.hash):
                self._save(nonce, offers)
            if self.next_nonce() == nonce:
                raise

    def transaction(self, nonce: int) -> Sent:
        """The mined transaction with a nonce below `next_nonce()`."""
        for offer in reversed(self._offers(nonce)):
            if sent := self._as_ours(self._look_up(offer.hash), nonce):
                return sent
        try:
            block = self._eth.get_block(self._block_of(nonce), full_transactions=True)
        except Web3RPCError:
            raise Unavailable(
                f"transaction {nonce} of {self._address} is not among those that this home recorded, "
                "and the node would not search for it; an archive node can"
            ) from None
        for found in block["transactions"]:
            if not isinstance(found, bytes) and (sent := self._as_ours(found, nonce)):
                return sent
        raise Unavailable(f"the node does not show transaction {nonce} of {self._address}")

    def _fees(self, waiting: _Offer | None, cap: int) -> tuple[int, int]:
        """The most to pay for a unit of gas, and the tip within that (EIP-1559)."""
        base = self._eth.get_block("latest").get("baseFeePerGas")
        if base is None:
            raise Unavailable("the chain has no EIP-1559 fees")
        # A node takes a replacement only if both figures rise by a tenth.
        least_fee, least_tip = (waiting.max_fee * 9 // 8 + 1, waiting.tip * 9 // 8 + 1) if waiting else (0, 0)
        tip = max(self._eth.max_priority_fee, least_tip)
        if (needed := max(base + tip, least_fee)) > cap:
            raise Unavailable(f"gas costs {needed / 1e9:g} gwei, above this anchor's limit of {cap / 1e9:g}")
        return min(max(2 * base + tip, least_fee), cap), tip

    def _block_of(self, nonce: int) -> int:
        """Searches back from the head, since most nodes keep only recent state."""

        def used(block: int) -> int:
            return self._eth.get_transaction_count(self._address, block)

        high, step = int(self._eth.block_number), 1
        while (low := max(high - step, 0)) and used(low) > nonce:
            high, step = low, step * 2
        return bisect_right(range(high), nonce, lo=low, key=used)

    def _look_up(self, transaction_hash: str) -> TxData | None:
        try:
            return self._eth.get_transaction(HexStr(transaction_hash))
        except TransactionNotFound:
            return None

    def _as_ours(self, found: TxData | None, nonce: int) -> Sent | None:
        if not found or (found["from"], found["nonce"]) != (self._address, nonce) or not found["blockNumber"]:
            return None
        return Sent(found["hash"].to_0x_hex(), found["blockNumber"], bytes(found["input"]))

    def _offers(self, nonce: int) -> list[_Offer]:
        path = self._folder / f"{nonce}.json"
        return read_saved(path, _Journal).offers if path.exists() else []

    def _save(self, nonce: int, offers: list[_Offer]) -> None:
        write_whole(self._folder / f"{nonce}.json", msgspec.json.encode(_Journal(1, offers)))
