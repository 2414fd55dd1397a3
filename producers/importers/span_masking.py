"""A span without its credentials and card numbers, for the time that it waits on disk."""

from typing import Any, Final

import msgspec

from execproof.producers.capture import capture
from execproof.producers.importers.messages import decoded
from execproof.producers.importers.spans import Span
from execproof.producers.masking import mask
from execproof.schemas.events import from_json, to_json

# Published test values. `pii()` finds the same kinds in them, and the evidence masks them again.
_STAND_INS: Final = {"card": "4242424242424242", "secret": "AKIA" + "QQQQWWWW7777ZZZZ"}
_ENCODED: Final = "$execproof.json"  # holds the value of a text that was JSON


class MaskedSpan(msgspec.Struct):
    span: Span
    hidden: dict[str, list[str]]  # the kinds behind each placeholder

    @classmethod
    def of(cls, span: Span) -> "MaskedSpan":
        content, _, places = mask(capture([span.name, _opened(capture(span.attributes))]))
        hidden: dict[str, set[str]] = {}
        for place in places:
            hidden.setdefault(place["placeholder"], set()).add(place["kind"])
        if not hidden:
            return cls(span, {})
        name, attributes = from_json(content)
        masked = msgspec.structs.replace(span, name=name, attributes=attributes)
        return cls(masked, {placeholder: sorted(kinds) for placeholder, kinds in hidden.items()})

    def with_stand_ins(self) -> Span:
        """For when the real values are gone, so that a policy still sees that there was a card."""
        if not self.hidden:
            return self.span
        text = to_json(self.span.attributes)
        for placeholder, kinds in self.hidden.items():
            if stand_in := " ".join(_STAND_INS[kind] for kind in kinds if kind in _STAND_INS):
                text = text.replace(placeholder.encode(), stand_in.encode())
        return msgspec.structs.replace(self.span, attributes=_closed(from_json(text)))


def without_secrets(value: Any) -> Any:
    content, is_json, _ = mask(capture(_opened(capture(value))))
    return from_json(content) if is_json else content.decode()


def _opened(value: Any, levels: int = 32) -> Any:
    """Attributes hold JSON as text, even within JSON. Escapes would hide a secret, or its name."""
    if not levels:
        return value
    if isinstance(value, dict):
        return {name: _opened(item, levels - 1) for name, item in value.items()}
    if isinstance(value, list):
        return [_opened(item, levels - 1) for item in value]
    inner = decoded(value)
    return value if inner is value else {_ENCODED: _opened(capture(inner), levels - 1)}


def _closed(value: Any) -> Any:
    if isinstance(value, dict):
        closed = {name: _closed(item) for name, item in value.items()}
        return to_json(closed[_ENCODED]).decode() if closed.keys() == {_ENCODED} else closed
    return [_closed(item) for item in value] if isinstance(value, list) else value
