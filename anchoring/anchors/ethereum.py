"""An Ethereum account that sends itself each checkpoint. The reply kept names the transaction."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from time import monotonic, sleep
from typing import TYPE_CHECKING, Annotated

import msgspec

from execproof.anchoring.anchors import remote
from execproof.anchoring.anchors.base import Anchor, Attestation, Level, Log, Pin, decode_exactly
from execproof.anchoring.checkpoint import Checkpoint, parse_checkpoint
from execproof.schemas.errors import EvidenceError, InputError, Unavailable

if TYPE_CHECKING:
    from eth_account.signers.local import LocalAccount
    from web3 import Web3

    from execproof.anchoring.anchors.ethereum_account import Account

POLL_SECONDS = 3.0
PATIENCE_SECONDS = 1800.0


class _Mined(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    transaction: Annotated[str, msgspec.Meta(pattern=r"\A0x[0-9a-f]{64}\Z")]
    block: int


class EthereumPin(Pin, frozen=True, tag="ethereum"):
    chain_id: int
    address: str
    first_nonce: int  # earlier transactions of the account are not ours

    meaning = (
        "The operator states that this transaction carries the checkpoint; "
        "only looking it up on the chain proves that, and its time."
    )

    def is_like(self, other: Pin) -> bool:
        ours = self.chain_id, self.address
        return isinstance(other, EthereumPin) and (other.chain_id, other.address) == ours

    def check(self, reply: bytes, note: str) -> Attestation:
        mined = decode_exactly(reply, _Mined, "the Ethereum receipt")
        return self.attest(f"{mined.transaction} in block {mined.block} of chain {self.chain_id}")


class EthereumAnchor(Anchor, frozen=True, tag="ethereum"):
    pin: EthereumPin
    url: str
    key: str  # a reference to the account's private key
    confirmations: int
    max_fee_gwei: float

    level_read_back = Level.WITNESSED
    # Each submission costs money, so agents must not be able to cause many.
    least_pause = 600
    usual_pause = 3600

    def place(self) -> str:
        return f"{self.pin.address} at {remote.shown(self.url)}"

    def submit(self, note: str, log: Log) -> bytes:
        """Each round looks at the chain afresh, which also covers restarts and reorganizations."""
        signer, data = _signer(self.key), note.encode()
        if signer.address != self.pin.address:
            raise InputError(f"{self.key} is not the key of {self.pin.address}")
        deadline = monotonic() + PATIENCE_SECONDS
        with self._account(log) as account:
            nonce = account.next_nonce()
            if account.has_offered(nonce - 1, data):
                nonce -= 1
            while monotonic() < deadline:
                free = account.next_nonce()
                sent = account.transaction(nonce) if nonce < free else None
                if sent is None or sent.data != data:
                    nonce = free
                    account.offer(nonce, data, signer, round(self.max_fee_gwei * 10**9))
                    if account.next_nonce() > nonce:
                        continue
                elif account.depth(sent) >= self.confirmations:
                    return msgspec.json.encode(_Mined(sent.hash, sent.block))
                sleep(POLL_SECONDS)
        raise Unavailable(f"the transaction was not confirmed within {PATIENCE_SECONDS:.0f} s")

    def held(self, log: Log) -> Iterator[Checkpoint]:
        """Nonces have no gaps, so going through them shows everything that the account ever sent."""
        with self._account(log) as account:
            unseen = None
            for nonce in range(self.pin.first_nonce, account.next_nonce()):
                try:
                    checkpoint = parse_checkpoint(account.transaction(nonce).data.decode(errors="replace"))
                    if checkpoint.origin == log.origin:
                        yield checkpoint
                except EvidenceError:
                    continue  # it carries something else
                except Unavailable as error:
                    unseen = error  # a later one may still show a fork
            if unseen:
                raise unseen

    @contextmanager
    def _account(self, log: Log) -> Iterator["Account"]:
        with _node(self.url) as web3:
            from execproof.anchoring.anchors.ethereum_account import Account

            if (chain_id := web3.eth.chain_id) != self.pin.chain_id:
                raise Unavailable(
                    f"{remote.shown(self.url)} serves chain {chain_id}, not {self.pin.chain_id}"
                )
            yield Account(web3, self.pin.address, log.folder / f"{chain_id}-{self.pin.address}")


def connect(name: str, url: str, key: str, confirmations: int, max_fee_gwei: float) -> EthereumAnchor:
    if not remote.is_reference(key):
        raise InputError("the private key is not saved; put it elsewhere and give env:NAME or file:PATH")
    if not 0 < max_fee_gwei < math.inf:
        raise InputError(f"{max_fee_gwei} is not a price of gas")
    url, address = remote.checked_url(url), _signer(key).address
    with _node(url) as web3:
        pin = EthereumPin(name, web3.eth.chain_id, address, web3.eth.get_transaction_count(address))
    return EthereumAnchor(pin, url, remote.absolute(key), confirmations, max_fee_gwei)


def _signer(reference: str) -> "LocalAccount":
    _load_web3()
    from eth_account import Account

    secret = remote.resolve(reference)
    try:
        signer: LocalAccount = Account.from_key(secret)
    except Exception:  # of several kinds, some of which quote the key
        raise InputError(f"{reference} does not hold a private key of 64 hex digits") from None
    return signer


def _load_web3() -> None:
    """Its py_ecc raises the recursion limit to 100,000, at which deeply nested JSON overflows the C stack."""
    limit = sys.getrecursionlimit()
    try:
        remote.require("ethereum", "web3")
        import_module("web3")
    finally:
        sys.setrecursionlimit(min(limit, sys.getrecursionlimit()))


@contextmanager
def _node(url: str) -> Iterator["Web3"]:
    _load_web3()
    from web3 import HTTPProvider, Web3
    from web3.exceptions import Web3Exception
    from web3.middleware import ExtraDataToPOAMiddleware

    options = {"timeout": remote.TIMEOUT_SECONDS}
    web3 = Web3(HTTPProvider(remote.resolve(url), options, exception_retry_configuration=None))
    web3.middleware_onion.inject(ExtraDataToPOAMiddleware, layer=0)  # or such chains' blocks are refused
    try:
        yield web3
    except InputError:
        raise
    except Web3Exception as error:
        raise Unavailable(f"{remote.shown(url)}: {remote.quoted(str(error))}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:  # their text can hold the URL's API key
        raise Unavailable(f"cannot use {remote.shown(url)}: {type(error).__name__}") from None
