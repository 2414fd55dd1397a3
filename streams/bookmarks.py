"""Where a named reader of the embedded store has got to. One process holds a bookmark at a time."""

from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from filelock import FileLock, Timeout

from execproof.schemas.errors import InputError
from execproof.schemas.events import to_json
from execproof.schemas.files import private_folder, write_whole

VERSION = 1

P = TypeVar("P")


class _Saved(msgspec.Struct):
    version: int
    place: msgspec.Raw


class Bookmark(Generic[P]):
    def __init__(self, home: Path, name: str, kind: type[P]) -> None:
        folder = private_folder(home / "subscribers")
        self._file, self._kind = folder / f"{name}.json", kind
        self._lock = FileLock(folder / f"{name}.lock", timeout=0, mode=0o600, thread_local=False)

    @property
    def held(self) -> bool:
        return self._lock.is_locked

    def take(self) -> bool:
        try:
            self._lock.acquire()
        except Timeout:
            return False
        return True

    def release(self) -> None:
        self._lock.release()

    def load(self) -> P | None:
        try:
            saved = msgspec.json.decode(self._file.read_bytes(), type=_Saved)
            if saved.version != VERSION:
                raise InputError(
                    f"{self._file} has format version {saved.version}; this release reads {VERSION}"
                )
            return msgspec.json.decode(saved.place, type=self._kind)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise InputError(f"{self._file}: {error}; remove the file to read from the start again") from None

    def save(self, place: P) -> None:
        write_whole(self._file, to_json({"version": VERSION, "place": place}))
