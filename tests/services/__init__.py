"""The servers that tests run on loopback. `tests/stack.py` starts them all."""
