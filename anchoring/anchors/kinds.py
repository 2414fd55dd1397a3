"""Every kind of anchor. msgspec tells the members of each union apart by their `kind`."""

from typing import get_args

from execproof.anchoring.anchors.ethereum import EthereumAnchor, EthereumPin
from execproof.anchoring.anchors.ipfs import IpfsAnchor, IpfsPin
from execproof.anchoring.anchors.rfc3161 import TimestampAnchor, TimestampPin
from execproof.anchoring.anchors.s3 import S3Anchor, S3Pin
from execproof.anchoring.anchors.witness import WitnessAnchor, WitnessPin

AnyAnchor = TimestampAnchor | WitnessAnchor | EthereumAnchor | IpfsAnchor | S3Anchor
AnyPin = TimestampPin | WitnessPin | EthereumPin | IpfsPin | S3Pin

READ_BACK = {kind.__struct_config__.tag for kind in get_args(AnyAnchor) if kind.level_read_back}
