"""The `execproof` program, in a process of its own."""

import sys

from execproof.cli import main


def run() -> None:
    # chDB loads pyarrow and numpy if it can, for Arrow output that no command asks for.
    sys.modules["pyarrow"] = None  # type: ignore[assignment]
    main()


if __name__ == "__main__":
    run()
