"""eth-tester behind JSON-RPC, with what a real node adds: a pool of waiting transactions, and pruning."""

import json
import threading
from collections.abc import Mapping

from eth_account import Account
from eth_account.typed_transactions import TypedTransaction
from hexbytes import HexBytes
from web3 import EthereumTesterProvider, Web3

from services.loopback import answering


def as_wire(value):
    if isinstance(value, Mapping):
        return {name: as_wire(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_wire, value))
    if isinstance(value, bytes):
        return "0x" + bytes(value).hex()
    return hex(value) if type(value) is int else value


class Chain:
    """A context manager with `url` and a funded `account`. Offers below `least_tip` wait in `pool`."""

    def __init__(self):
        self.web3 = Web3(EthereumTesterProvider())
        self.tester = self.web3.provider.ethereum_tester
        self.account = Account.from_key(b"a" * 32)
        self.web3.eth.send_transaction({"to": self.account.address, "value": 10**18})
        self.lock = threading.RLock()
        self.pool, self.offers, self.least_tip, self.pruned = {}, [], 0, False
        self.before = lambda method: None

    def __enter__(self):
        self._server = answering(self._answer)
        self.url = self._server.__enter__()
        return self

    def __exit__(self, *error):
        self._server.__exit__(*error)

    def _answer(self, body):
        request = json.loads(body)
        with self.lock:
            try:
                self.before(request["method"])
                outcome = {"result": as_wire(self._call(request["method"], request["params"]))}
            except Exception as error:
                outcome = {"error": {"code": -32000, "message": str(error)}}
        return 200, json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}).encode()

    def _call(self, method, params):
        if method == "eth_sendRawTransaction":
            return self._send(HexBytes(params[0]))
        if method == "eth_getTransactionByHash":
            for offer in self.pool.values():
                if offer["hash"] == HexBytes(params[0]):
                    return {"from": self.account.address, "nonce": offer["nonce"], "blockNumber": None}
        if method == "eth_getTransactionCount" and self.pruned and params[1] != "latest":
            raise ValueError("missing trie node")
        result = self.web3.manager.request_blocking(method, params)
        if method == "eth_getBlockByNumber" and params[1]:  # eth-tester names their fields in its own way
            return {
                **result,
                "transactions": [
                    self.web3.eth.get_transaction(one["hash"]) for one in result["transactions"]
                ],
            }
        return result

    def _send(self, raw):
        offer = TypedTransaction.from_bytes(raw).as_dict() | {"hash": Web3.keccak(raw), "raw": raw}
        waiting = self.pool.get(offer["nonce"])
        if waiting and any(
            offer[fee] < waiting[fee] * 1.1 for fee in ("maxFeePerGas", "maxPriorityFeePerGas")
        ):
            raise ValueError("replacement transaction underpriced")
        self.offers.append(offer)
        self.pool[offer["nonce"]] = offer
        if offer["maxPriorityFeePerGas"] >= self.least_tip:
            self.mine(offer["nonce"])
        return offer["hash"]

    def mine(self, nonce):
        with self.lock:
            self.web3.eth.send_raw_transaction(self.pool.pop(nonce)["raw"])
