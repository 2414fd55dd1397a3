"""Reading and saving the policy files that the editor may change."""

import codecs
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from filelock import FileLock

from execproof.audit.dashboard.context import Context
from execproof.policies.sets import PolicySet, policy_files
from execproof.policies.yamlfile import read_text
from execproof.schemas.entries import Notice
from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.events import policy_digest
from execproof.schemas.files import write_whole
from execproof.schemas.findings import to_datetime

SAVED, NOT_SAVED = "policy.saved", "policy.not_saved"
HISTORY = 20


def editable(shared: Context) -> dict[str, Path]:
    """By name. A request picks from these and never gives a path."""
    return {file.name: file for file in policy_files(shared.policies)} if shared.policies else {}


def locate(shared: Context, name: str) -> Path:
    if file := editable(shared).get(name):
        return file
    raise HTTPException(404, f"there is no policy file {name!r}")


def save(shared: Context, name: str, text: str, version: str, person: str, comment: str) -> str:
    """Returns the new version. The log hears of it first, so no save goes unrecorded."""
    file = locate(shared, name)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    _check_name_is_free(shared, PolicySet.parse(text, name), file)
    with FileLock(shared.settings.home / "policy-editor.lock", mode=0o600):
        current = _unchanged(file, version)
        if current == text:
            return version
        if not (os.access(file, os.W_OK) and os.access(file.resolve().parent, os.W_OK)):
            raise InputError(f"{name} is read-only for this server")
        facts = {
            "file": name,
            "by": person,
            "comment": comment,
            "before": version,
            "after": policy_digest(text),
        }
        with shared.access.use() as store:
            store.add_policies({version: current, facts["after"]: text})
        shared.access.log(Notice(SAVED, facts, time.time_ns() // 1000))
        try:
            _unchanged(file, version)  # logging can wait long for the store
            _replace(file.resolve(), text)
        except (OSError, HTTPException) as error:
            shared.access.log(Notice(NOT_SAVED, facts, time.time_ns() // 1000))
            if isinstance(error, OSError):
                raise Unavailable(f"{name} could not be written: {error.strerror}") from None
            raise
    return facts["after"]


def _unchanged(file: Path, version: str) -> str:
    current = read_text(file)
    if policy_digest(current) != version:
        raise HTTPException(409, f"{file.name} has changed since you opened it, so nothing was saved")
    return current


def _check_name_is_free(shared: Context, policies: PolicySet, file: Path) -> None:
    for other in editable(shared).values():
        try:
            taken = other != file and PolicySet.parse(read_text(other)).name == policies.name
        except InputError:
            continue  # another file's fault must not stop this one's repair
        if taken:
            raise InputError(f"the set {policies.name!r} is also defined in {other.name}")


def _replace(file: Path, text: str) -> None:
    """Keeps the file's line ends, byte order mark, permissions and owner."""
    old, was = file.read_bytes(), file.stat()
    mark = codecs.BOM_UTF8 if old.startswith(codecs.BOM_UTF8) else b""
    write_whole(file, mark + (text.replace("\n", "\r\n") if b"\r\n" in old else text).encode())
    with suppress(PermissionError):
        os.chown(file, -1, was.st_gid)
        os.chown(file, was.st_uid, -1)
    file.chmod(was.st_mode & 0o777)


def history(shared: Context, name: str) -> list[dict[str, Any]]:
    """The file's latest saves, newest first."""
    with shared.access.use() as store:
        rows = store.log_rows(
            "kind = 'notice' AND JSONExtractString(statement, 'act') IN {acts:Array(String)}"
            " AND JSONExtractString(statement, 'facts', 'file') = {name:String}",
            acts=[SAVED, NOT_SAVED],
            name=name,
        )
    notices = [(row.index, row.entry.read()) for row in reversed(rows[-HISTORY:])]
    return [
        notice.facts | {"time": to_datetime(notice.time), "saved": notice.act == SAVED, "log_index": index}
        for index, notice in notices
        if isinstance(notice, Notice)
    ]
