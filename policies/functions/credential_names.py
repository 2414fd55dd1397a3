"""Tells from a field's name and value whether it is a credential."""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any, Final

from execproof.policies.functions.patterns import compiled

# In the syntax common to `re` and RE2. A name may have any prefix, as in `db_password` or `PGPASSWORD`.
_SURE: Final = (
    r"(?:pass(?:words?|wd|phrase|code|key)|secrets?|(?:card[_ -]?)?security[_ -]?code|cv[vc]2?"
    r"|(?:api|access|secret|private|signing|encryption|account|subscription|master|auth|ssh|consumer)"
    r"[_ .-]?keys?|(?:access|refresh|auth|api|id|session|bearer|bot|security|private)[_ -]?token"
    r"|(?:db|smtp|user|admin|mail|ftp|root|redis|sql|pg)[_-]pass|seed[_ -]?phrase|recovery[_ -]?codes?)"
    r"(?:[_-]?(?:hash|confirm|confirmation|new|old|value|string|pem|base|[12]))?|密码|\\+u5bc6\\+u7801"
)
_VENDOR_KEY: Final = r"(?:app|client|service|role|admin|license|openai|anthropic|stripe|azure|aws)[_-]?key"
_SHORT: Final = "pass|pw|auth|oauth|sig|jwt|bearer|pin|otp"
NAMES: Final = (
    rf"{_SURE}|{_VENDOR_KEY}|token|pwd|credentials?|authorization|auth[_-]?header|cookies?|mnemonic"
    rf"|x-(?:amz|goog)-signature|(?:\b|_|\\[nrt]|%[0-9a-f]{{2}}|\\u00..)(?:{_SHORT})"
)
_OTHER_TOKEN: Final = (  # cursors, idempotency keys and the tokens of language models
    r"page|paging|pagination|next|prev|cursor|continu|sync|resume|scroll|delta|skip|idempoten"
    r"|(?:^|_)(?:start|end|after|before|from|last|request|[be]os|pad|unk|stop|per)_|^client_token"
)
_PLACEHOLDER: Final = r"\[masked [a-z_+]+(?: \d+)?\]"
_LABELLED: Final = [
    *((name, "value") for name in ("name", "key", "field")),
    *((name, "Value") for name in ("Name", "Key")),
    *(("selector", slot) for slot in ("value", "text")),  # a browser's form
]


def credential_slots(container: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> list[Any]:
    """The keys or indexes whose whole value is a credential, by the name that it is given."""
    if not isinstance(container, dict):
        return [
            index
            for index, (name, value) in enumerate(pairwise(container), 1)
            if isinstance(name, str) and _introduces(name, value, len(container) == 2)
        ]
    slots = [key for key, value in container.items() if is_credential(str(key), value)]
    for name, slot in _LABELLED:
        given = container.get(name)
        if isinstance(given, str) and " " not in given and is_credential(given, container.get(slot)):
            slots.append(slot)
    return slots


def _introduces(name: str, value: object, is_pair: bool) -> bool:
    """A command's option, or a header as a pair. ["password", "email"] is a list of columns."""
    if name.startswith("--"):
        return not str(value).startswith("-") and is_credential(name, value)
    if not is_pair or " " in name or not is_credential(name, value):
        return False
    is_header = "-" in name or name.lower() in ("authorization", "cookie")
    return is_header or (isinstance(value, str) and not value.replace("_", "").isalpha())


def is_credential(name: str, value: object) -> bool:
    """Whether a field of this name, holding this value, is a credential as a whole."""
    test = _test_for(name[-48:])
    if not test or value is None or isinstance(value, bool) or value in ("", [], {}):
        return False
    return not (isinstance(value, str) and compiled(_PLACEHOLDER).fullmatch(value)) and test(value)


def is_plain_word(text: str) -> bool:
    return len(text) < 16 and text.rstrip(".").isalpha()


def _is_opaque(value: object) -> bool:
    """Not words, a price or a blockchain address, which are also called tokens."""
    if isinstance(value, dict):
        return _is_opaque(value.get("value"))
    if isinstance(value, list):
        return any(isinstance(item, str) and _is_opaque(item) for item in value)
    if not isinstance(value, str) or len(value) < 6 or is_plain_word(value):
        return False
    return not re.fullmatch(r"\d*\.\d+|0x[0-9a-fA-F]{40}|oauth2|[\w,.]{1,12}(?: [\w,.]{1,12})+", value)


def _is_opaque_or_holder(value: object) -> bool:
    return isinstance(value, dict | list) or _is_opaque(value) or "=" in str(value)


# Names in lower case with underscores, each with the test that a value must pass. The first match holds.
_TESTS: Final[list[tuple[str, Callable[[Any], bool] | None]]] = [
    (rf"(?:{_SURE})$", lambda value: True),
    (r"pwd$", lambda value: not str(value).startswith("/")),  # else the shell's working folder
    (r"(?:^|proxy_|http_|x_)authorization$|auth_?header$", lambda value: isinstance(value, str | list)),
    (r"(?:credentials?|cookies?|^o?auth)$", _is_opaque_or_holder),
    (r"(?:^|_)(?:pin|otp)$", lambda value: bool(re.fullmatch(r"\d{4,}|\w{12,}", str(value)))),
    (r"mnemonic$", lambda value: str(value).count(" ") >= 11),
    (rf"^(?=.*token$).*(?:{_OTHER_TOKEN})|boarding_pass$", None),
    (rf"(?:token|{_VENDOR_KEY}|(?:^|_)(?:pass|pw|jwt|bearer|auth)|^sig|(?:amz|goog)_signature)$", _is_opaque),
]


@lru_cache(maxsize=4096)
def _test_for(name: str) -> Callable[[Any], bool] | None:
    spelt = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]+", "_", name.strip(" -#\"']")).lower()
    views = spelt, name.lower().rstrip()  # `passWord` is one word
    return next((test for names, test in _TESTS if any(re.search(names, view) for view in views)), None)
