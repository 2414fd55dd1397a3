"""Outside parties that vouch for a checkpoint."""
