"""What every route shares: the store, the caller, time ranges and JSON replies."""

import threading
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from execproof.audit.dashboard.sessions import Person
from execproof.policies.approvals import Approvals
from execproof.policies.models import as_moment
from execproof.schemas.events import MAX_TIME, to_json
from execproof.schemas.findings import to_micros
from execproof.schemas.settings import Settings
from execproof.streams.access import StoreAccess


@dataclass(frozen=True)
class Context:
    access: StoreAccess
    approvals: Approvals
    policies: Path | None  # the file or folder that the editor may change
    backtesting: threading.Lock = field(default_factory=threading.Lock)

    @property
    def settings(self) -> Settings:
        return self.access.settings


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Shared = Annotated[Context, Depends(_context)]


def needs(role: str) -> Any:
    """A dependency that gives the caller, who must have the role."""

    async def caller(request: Request) -> Person:
        person: Person = request.state.person
        if role not in person.roles:
            raise HTTPException(403, f"this needs the role {role}, which {person.name} does not have")
        return person

    return Depends(caller)


class Reply(Response):
    """JSON by msgspec, which keeps decimals exact and takes structs."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content)


def download(name: str) -> dict[str, str]:
    """Headers that make a browser save the reply. The name is never a user's text."""
    return {"Content-Disposition": f'attachment; filename="{name}"'}


class Asked(BaseModel):
    """A misspelt filter is refused, since ignoring it would answer another question."""

    model_config = ConfigDict(extra="forbid", frozen=True)


Term = Annotated[str, Field(max_length=1024)]
Moment = Annotated[datetime, BeforeValidator(as_moment)]


class Period(Asked):
    since: Moment | None = None
    until: Moment | None = None

    @property
    def start(self) -> int:
        return _clamped(self.since) if self.since else 0

    @property
    def end(self) -> int:
        """Exclusive, in microseconds."""
        return _clamped(self.until) if self.until else MAX_TIME + 1


def _clamped(moment: datetime) -> int:
    return min(max(to_micros(moment), 0), MAX_TIME + 1)


def sql_time(parameter: str) -> str:
    """SQL for the moment that a parameter gives in microseconds."""
    return f"fromUnixTimestamp64Micro({{{parameter}:Int64}}, 'UTC')"


def sql_between(column: str) -> str:
    return f"{column} >= {sql_time('start')} AND {column} < {sql_time('end')}"


def sql_equal(values: dict[str, str]) -> str:
    """SQL that compares each column with the parameter of its name, where the value is not empty."""
    return " AND ".join(f"{name} = {{{name}:String}}" for name, value in values.items() if value) or "1"
