"""An IPFS node, through Kubo's RPC. The reply kept is the CID of the checkpoint as a raw block."""

from base64 import b32encode
from collections.abc import Iterator
from hashlib import sha256

import msgspec

from execproof.anchoring.anchors import remote
from execproof.anchoring.anchors.base import Anchor, Attestation, Level, Log, Pin
from execproof.anchoring.anchors.labels import label, read_label
from execproof.anchoring.checkpoint import Checkpoint, parse_checkpoint
from execproof.schemas.errors import EvidenceError, Unavailable

_RAW_SHA256_CID = bytes.fromhex("01551220")


def content_id(data: bytes) -> str:
    return "b" + b32encode(_RAW_SHA256_CID + sha256(data).digest()).decode().lower().rstrip("=")


class IpfsPin(Pin, frozen=True, tag="ipfs"):
    meaning = (
        "The checkpoint has this IPFS address; that proves no time and no publication, "
        "and binds the operator only to those who kept the address or a copy."
    )

    def check(self, reply: bytes, note: str) -> Attestation:
        cid = content_id(note.encode())
        if reply != cid.encode():
            raise EvidenceError("the IPFS address is not that of this checkpoint")
        return self.attest(cid)


class _Listed(msgspec.Struct, rename="pascal"):
    cid: str
    name: str = ""


class IpfsAnchor(Anchor, frozen=True, tag="ipfs"):
    pin: IpfsPin
    url: str

    level_read_back = Level.SIGNED  # whoever runs the node can unpin

    def place(self) -> str:
        return remote.shown(self.url)

    def submit(self, note: str, log: Log) -> bytes:
        cid = content_id(note.encode())
        block = {"cid-codec": "raw", "mhtype": "sha2-256", "pin": "true"}
        stored = remote.ask(self.url, "/api/v0/block/put", params=block, files={"data": note.encode()})
        if cid.encode() not in stored:
            raise Unavailable(f"{self.place()} stored the checkpoint under another address")
        remote.ask(self.url, "/api/v0/pin/add", params={"arg": cid, "name": label(parse_checkpoint(note))})
        return cid.encode()

    def held(self, log: Log) -> Iterator[Checkpoint]:
        query = {"type": "recursive", "name": log.origin + "/", "names": "true", "stream": "true"}
        with remote.posting(self.url, "/api/v0/pin/ls", params=query) as response:
            if response.status_code != 200:
                raise remote.refusal(self.url, response.status_code, next(response.iter_raw(), b""))
            for line in response.iter_lines():
                try:
                    listed = msgspec.json.decode(line, type=_Listed)
                except msgspec.DecodeError:
                    raise Unavailable(f"{self.place()} listed {remote.quoted(line)}") from None
                if checkpoint := read_label(listed.name, log.origin):
                    yield checkpoint


def connect(name: str, url: str) -> IpfsAnchor:
    anchor = IpfsAnchor(IpfsPin(name), remote.checked_url(url))
    remote.ask(anchor.url, "/api/v0/version")
    return anchor
