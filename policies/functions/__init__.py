"""The functions that policy expressions can call."""
