"""Writing the home's small files: private, whole and durable."""

import os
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
    from tempfile import NamedTemporaryFile  # slow to import, and most agents never come here

    with NamedTemporaryFile(dir=private_folder(path.parent), prefix=".", delete=False) as draft:
        try:
            draft.write(data)
            draft.flush()
            os.fsync(draft.fileno())
            (os.replace if replace else os.link)(draft.name, path)
        except FileExistsError:
            pass
        finally:
            Path(draft.name).unlink(missing_ok=True)
    sync_folder(path.parent)
