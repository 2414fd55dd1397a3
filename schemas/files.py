"""Writing the home's small files: private, whole and durable."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path


def private_folder(path: Path) -> Path:
    if not path.parent.exists():
        private_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, data: bytes, *, replace: bool = True) -> None:
    """Readers see the old file or the new one. Without `replace`, the first of racing writers wins."""
    draft = private_folder(path.parent) / f".{os.urandom(8).hex()}"
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileExistsError):
            (os.replace if replace else os.link)(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)
