"""Tells from a field's name and value whether it is a credential."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, Final

from execproof.policies.functions.patterns import compiled

# In the syntax common to `re` and RE2. A name may have any prefix, as in `db_password` or `PGPASSWORD`.
_SURE: Final = (
    r"(?:pass(?:words?|wd|phrase|code|key)|secrets?|secure[_-]?string|(?:card[_ -]?)?security[_ -]?code"
    r"|cv[vc]2?|(?:api|access|secret|private|signing|encryption|account|subscription|master|auth|ssh|consumer)"
    r"[_ .-]?keys?|(?:access|refresh|auth|api|id|session|bearer|bot|security|private)[_ -]?token"
    r"|(?:db|smtp|user|admin|mail|ftp|root|redis|sql|pg)[_-]pass|requirepass|client-key-data"
    r"|seed[_ -]?phrase|recovery[_ -]?codes?)"
    r"(?:[_-]?(?:hash|confirm|confirmation|new|old|value|string|pem|base|prod|production|staging|dev|[12]))?"
    r"|密码|\\+u5bc6\\+u7801"
)
_VENDOR_KEY: Final = r"(?:app|client|service|role|admin|license|openai|anthropic|stripe|azure|aws)[_-]?key"
_SHORT: Final = "pass|pw|auth|oauth|sig|jwt|bearer|pin|otp|psk"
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
    *((name, "value") for name in ("name", "key", "field", "type")),
    *((name, "Value") for name in ("Name", "Key", "Type")),
    *((f"{kind}Key", f"{kind}Value") for kind in ("Parameter", "Output")),  # CloudFormation
    *(("selector", slot) for slot in ("value", "text")),  # a browser's form
]
_HEADERS: Final = ("columns", "cols", "column_names", "fields", "header", "headers", "meta")
_MAX_WRAPPINGS: Final = 4  # of {"value": ...}
_LABEL: Final = r"(?:[^=;'\"`(){}<>\[\]\\]|'s\b|\([^()]*\)){0,200}+"  # no code, as a column's name
_EMPTY_CELL: Final = r"(?i)null|nil|none|nan|n/a|true|false|yes|no|\\N|<\w+>|\W*|\[masked .*"

# Keys or indexes. Each holds a credential as a whole, or, if it has slots of its own, at those.
Slots = dict[Any, "Slots"]


def credential_slots(container: dict[Any, Any] | Sequence[Any]) -> Slots:
    """Where there are credentials, by the names that the container gives to its values."""
    if not isinstance(container, dict):
        slots = _in_rows(container, [], set())
        for index, (name, value) in enumerate(pairwise(container), 1):
            if isinstance(name, str) and (
                _is_option(name, value)
                if name.startswith("--")
                else len(container) == 2 and is_pair(name, value)
            ):
                slots[index] = {}
        return slots
    slots = {}
    for header in (container[name] for name in _HEADERS if isinstance(container.get(name), list)):
        names = [column.get("name") if isinstance(column, dict) else column for column in header]
        for key, rows in container.items() if (columns := credential_columns(names)) else ():
            if key not in _HEADERS and isinstance(rows, list) and (cells := _in_rows(rows, names, columns)):
                slots[key] = cells
    slots |= {key: {} for key, value in container.items() if is_credential(str(key), value)}
    for name, slot in _LABELLED:
        given = container.get(name)
        if isinstance(given, str) and " " not in given and is_credential(given, container.get(slot)):
            slots[slot] = {}
    return slots


def _in_rows(rows: Sequence[Any], header: Sequence[Any], columns: set[int]) -> Slots:
    """The cells below a header: the one given, or a row of names that follows no row of its own length."""
    slots: Slots = {}
    length = len(header)
    for index, row in enumerate(rows):
        if not isinstance(row, list | tuple):
            columns, length = set(), 0
        elif columns:
            named = (column for column in range(len(row)) if column in columns)
            if cells := [column for column in named if is_cell_credential(header[column], row[column])]:
                slots[index] = {column: {} for column in cells}
        else:
            if len(row) != length and not (len(row) == 2 and is_pair(*row)):
                header, columns = row, credential_columns(row)
            length = len(row)
    return slots


def credential_columns(header: Sequence[Any]) -> set[int]:
    """Those whose name may be a credential's. None, unless the row could be a header."""
    if not all(isinstance(name, str) and compiled(_LABEL).fullmatch(name) for name in header):
        return set()
    return {column for column, name in enumerate(header) if _test_for(name[-48:]) and name.count(" ") < 3}


def is_cell_credential(column: str, value: object) -> bool:
    """As `is_credential`, for tables, which write that there is no value in many ways."""
    is_empty = isinstance(value, str) and compiled(_EMPTY_CELL).fullmatch(value)
    return not is_empty and is_credential(column, value)


def _is_option(name: str, value: object) -> bool:
    return is_credential(name, value) and not (isinstance(value, str) and value.startswith("-"))


def is_pair(name: object, value: object) -> bool:
    """A credential beside its name, as in a list of headers. ["password", "email"] is a list of columns."""
    if not isinstance(name, str) or " " in name or not is_credential(name, value):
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


def _text(value: object) -> str:
    return "" if isinstance(value, dict | list) else str(value)


def _is_opaque(value: object) -> bool:
    """Not words, a price or a blockchain address, which are also called tokens."""
    for _ in range(_MAX_WRAPPINGS):
        value = value.get("value") if isinstance(value, dict) else value
    if isinstance(value, list):
        return any(isinstance(item, str) and _is_opaque(item) for item in value)
    if not isinstance(value, str) or len(value) < 6 or is_plain_word(value):
        return False
    return not re.fullmatch(r"\d*\.\d+|0x[0-9a-fA-F]{40}|oauth2|[\w,.]{1,12}(?: [\w,.]{1,12})+", value)


def _is_opaque_or_holder(value: object) -> bool:
    return isinstance(value, dict | list) or _is_opaque(value) or (isinstance(value, str) and "=" in value)


# Names in lower case with underscores, each with the test that a value must pass. The first match holds.
_TESTS: Final[list[tuple[str, Callable[[Any], bool] | None]]] = [
    (rf"(?:{_SURE})$", lambda value: True),
    (r"pwd$", lambda value: not _text(value).startswith("/")),  # else the shell's working folder
    (r"(?:^|proxy_|http_|x_)authorization$|auth_?header$", lambda value: isinstance(value, str | list)),
    (r"(?:credentials?|cookies?|^o?auth)$", _is_opaque_or_holder),
    (r"(?:^|_)(?:pin|otp)$", lambda value: bool(re.fullmatch(r"\d{4,}|\w{12,}", _text(value)))),
    (
        r"mnemonic$",
        lambda value: (len(value) - 1 if isinstance(value, list) else _text(value).count(" ")) >= 11,
    ),
    (rf"^(?=.*token$).*(?:{_OTHER_TOKEN})|boarding_pass$", None),
    (
        rf"(?:token|{_VENDOR_KEY}|(?:^|_)(?:pass|pw|jwt|bearer|auth|psk)|^sig|(?:amz|goog)_signature)$",
        _is_opaque,
    ),
]


@lru_cache(maxsize=4096)
def _test_for(name: str) -> Callable[[Any], bool] | None:
    spelt = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]+", "_", name.strip(" -#\"']")).lower()
    views = spelt, name.lower().rstrip()  # `passWord` is one word
    return next((test for names, test in _TESTS if any(re.search(names, view) for view in views)), None)
