"""Merkle trees, checkpoints, anchors and the offline verifier."""
