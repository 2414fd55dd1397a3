"""What a worker judges events by: the policy sets that they name, its own, and its anomaly model."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache

from execproof.policies.reloading import Reloader
from execproof.policies.replay import TraceReplay
from execproof.policies.sets import PolicySet, load_all
from execproof.schemas.errors import InputError
from execproof.schemas.events import Event, policy_digest
from execproof.schemas.findings import Finding
from execproof.schemas.settings import Settings
from execproof.sinks.store import Store
from execproof.streams.anomaly import ModelFile
from execproof.streams.core import Judge


@lru_cache(maxsize=256)
def _compile(text: str) -> PolicySet | None:
    try:
        return PolicySet.parse(text, "<recorded policies>")
    except InputError:
        return None


class RecordedPolicies:
    """Looks up a policy set by its digest in the store. None if it is not there or does not load."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.get: Callable[[str], PolicySet | None]
        self.forget()

    def forget(self) -> None:
        self.get = lru_cache(maxsize=256)(self._load)

    def _load(self, digest: str) -> PolicySet | None:
        text = self._store.policy_text(digest) if len(digest) == 64 else None
        return _compile(text) if text is not None and policy_digest(text) == digest else None


class Auditor:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self.recorded = RecordedPolicies(store)
        self._own = Reloader(settings.policies, load_all) if settings.policies else None
        self._allowed = (
            Reloader(settings.registered_policies, load_all) if settings.registered_policies else None
        )
        self.anomalies = ModelFile(settings.home)
        self.sets: Sequence[PolicySet] = ()
        self.digests: tuple[str, ...] = ()  # of all that the worker itself audits with, for its seals
        self._registered: set[str] | None = set() if self._allowed else None

    def refresh(self) -> None:
        if self._own:
            self.sets = list(self._own.current().values())
        self.anomalies.refresh()
        digests = tuple(filter(None, [*(found.digest for found in self.sets), self.anomalies.digest]))
        if digests != self.digests:
            self.learn({found.digest: found.text for found in self.sets})
            self.digests = digests
        if self._allowed and self._registered is not None:
            self._registered.clear()  # in place, since open traces share it
            self._registered.update(found.digest for found in self._allowed.current().values())

    def learn(self, texts: dict[str, str]) -> None:
        """Store policy texts, by digest, before any row that names them."""
        if new := {digest: text for digest, text in texts.items() if not self.recorded.get(digest)}:
            self._store.add_policies(new)
            self.recorded.forget()

    def judge(self, trace_id: str) -> Judge:
        return _TraceJudge(self, self._registered)


class _TraceJudge:
    __slots__ = ("_auditor", "_replay", "_scorer")

    def __init__(self, auditor: Auditor, registered: Collection[str] | None) -> None:
        self._auditor = auditor
        self._replay = TraceReplay(registered)
        self._scorer = auditor.anomalies.scorer()

    def feed(self, events: Sequence[Event], start: int) -> dict[int, list[Finding]]:
        feed, recorded, own = self._replay.feed, self._auditor.recorded.get, self._auditor.sets
        found = {seq: some for seq, event in enumerate(events, start) if (some := feed(event, recorded, own))}
        if self._scorer:
            for seq, event in enumerate(events, start):
                if anomalies := self._scorer.feed(event):
                    found.setdefault(seq, []).extend(anomalies)
        return found
