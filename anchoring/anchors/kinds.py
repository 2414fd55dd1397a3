"""Every kind of anchor. msgspec tells the members of each union apart by their `kind`."""

from execproof.anchoring.anchors.ethereum import EthereumAnchor, EthereumPin
from execproof.anchoring.anchors.ipfs import IpfsAnchor, IpfsPin
from execproof.anchoring.anchors.rfc3161 import TimestampAnchor, TimestampPin
from execproof.anchoring.anchors.s3 import S3Anchor, S3Pin
from execproof.anchoring.anchors.witness import WitnessAnchor, WitnessPin

AnyAnchor = TimestampAnchor | WitnessAnchor | EthereumAnchor | IpfsAnchor | S3Anchor
AnyPin = TimestampPin | WitnessPin | EthereumPin | IpfsPin | S3Pin
