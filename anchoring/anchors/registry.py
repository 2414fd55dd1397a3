"""The `anchors` folder of a home (format version 1): each anchor's settings and how it last fared.

A removed anchor stays as `retired` and keeps its name, so that its receipts can still be checked.
"""

import re
from itertools import count
from math import inf
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from execproof.anchoring.anchors.base import NAME_PATTERN, read_saved
from execproof.anchoring.anchors.kinds import AnyAnchor, AnyPin
from execproof.schemas.errors import InputError
from execproof.schemas.files import private_folder, write_whole


class Configured(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    version: Literal[1] = 1
    anchor: AnyAnchor
    every: Annotated[float, msgspec.Meta(gt=0)] | None = None  # seconds
    retired: bool = False

    @property
    def name(self) -> str:
        return self.anchor.pin.name

    def pause(self, default: float) -> float:
        return self.every or max(self.anchor.usual_pause or 0, default)


class Status(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Times are Unix seconds, and 0 for never."""

    version: Literal[1] = 1
    tried: float = 0
    succeeded: float = 0
    size: int = 0  # of the last checkpoint that was anchored
    reference: str = ""
    failures: int = 0  # since the last success
    error: str = ""
    alarm: bool = False  # the anchor contradicted the log

    @property
    def state(self) -> str:
        if self.error:
            return "alarm" if self.alarm else "failing"
        return "ok" if self.succeeded else "waiting"


class Registry:
    def __init__(self, home: Path) -> None:
        self.folder = home / "anchors"

    def names(self) -> list[str]:
        """Of retired anchors too."""
        return sorted(path.stem for path in self.folder.glob("*.json") if re.match(NAME_PATTERN, path.stem))

    def get(self, name: str) -> Configured:
        if name not in (names := self.names()):
            raise InputError(f"there is no anchor {name!r}; known: {', '.join(names) or 'none'}")
        path = self.folder / f"{name}.json"
        configured = read_saved(path, Configured)
        if configured.name != name:
            raise InputError(f"{path}: holds the anchor {configured.name}; name the file after it")
        return configured

    def active(self) -> list[Configured]:
        return [configured for configured in map(self.get, self.names()) if not configured.retired]

    def pins(self) -> list[AnyPin]:
        """What a trust file holds, retired anchors included."""
        return [self.get(name).anchor.pin for name in self.names()]

    def add(self, anchor: AnyAnchor, name: str | None = None, every: float | None = None) -> Configured:
        """Without a name it is called KIND, KIND-2 and so on. Adding an anchor again updates it.

        Only the same pin can take a used name, at a new URL if the name is given.
        """
        if name is not None and not re.match(NAME_PATTERN, name):
            raise InputError(f"{name!r} cannot name an anchor: use up to 64 of a-z, 0-9, - and _")
        if every is not None and not 0 < every < inf:
            raise InputError(f"{every} is not a number of seconds")
        numbered = (anchor.kind if number == 1 else f"{anchor.kind}-{number}" for number in count(1))
        with self.lock(".registry"):
            for candidate in [name] if name else numbered:
                pin = replace(anchor.pin, name=candidate)
                if candidate in self.names():
                    earlier = self.get(candidate).anchor
                    if not earlier.pin.is_like(pin) or not (name or earlier.place() == anchor.place()):
                        continue
                    pin = earlier.pin
                return self._save(Configured(anchor=replace(anchor, pin=pin), every=every))
        raise InputError(f"the name {name} belongs to another anchor, whose receipts still need it")

    def retire(self, name: str) -> None:
        with self.lock(".registry"):
            self._save(replace(self.get(name), retired=True))

    def status(self, name: str) -> Status:
        path = self.folder / f"{name}.status"
        return read_saved(path, Status) if path.exists() else Status()

    def set_status(self, name: str, status: Status) -> None:
        write_whole(self.folder / f"{name}.status", msgspec.json.encode(status))

    def lock(self, name: str) -> FileLock:
        return FileLock(private_folder(self.folder) / f"{name}.lock", mode=0o600)

    def _save(self, configured: Configured) -> Configured:
        text = msgspec.json.format(msgspec.json.encode(configured))
        write_whole(self.folder / f"{configured.name}.json", text + b"\n")
        return configured
