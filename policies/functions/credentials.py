"""Finds credentials in text, by the shape that their issuer gives them or by the name that they go by."""

import re
from typing import Final

from execproof.policies.functions.credential_names import NAMES, is_credential, is_plain_word
from execproof.policies.functions.patterns import Span, Spans, compiled, places, scan

# These are written in the syntax common to `re` and RE2, because the hint is built from them.
_ISSUED: Final = "|".join(
    [
        r"sk-[a-z_-]{0,24}[A-Z0-9][A-Za-z0-9_-]{14,}|sk-[a-z]{20,}|sk-(?:proj|ant)-[A-Za-z0-9_-]{12,}",
        r"[sr]k_(?:live|test)_[A-Za-z0-9]{10,}|whsec_[A-Za-z0-9+/=]{20,}",  # Stripe, webhooks
        r"AKIA[A-Z0-9]{16}|ASIA[A-Z2-7]{16}\b",  # AWS
        r"gh[pousr]_[A-Za-z0-9]{20,}|(?:github_pat_|glpat-|dckr_pat_|ATATT|pypi-AgE)[A-Za-z0-9_=-]{20,}",
        r"(?:xox[abeprs]|xapp)-[A-Za-z0-9-]{10,}|hooks\.slack\.com/services/[A-Za-z0-9/]{20,}",
        r"discord(?:app)?\.com/api/webhooks/\d+/[A-Za-z0-9_-]{20,}",
        r"AIza[A-Za-z0-9_-]{30,}|ya29\.[A-Za-z0-9_.-]{20,}|GOCSPX-[A-Za-z0-9_-]{20,}",  # Google
        r"(?:hf|npm|gsk|shpat|r8|ntn|glsa|sbp|lin_api|do[por]_v1|lsv2_(?:pt|sk))_[A-Za-z0-9]{30}[A-Za-z0-9_]*",
        r"(?:xai-|pplx-|tvly-(?:dev-|prod-)?|hvs\.|AGE-SECRET-KEY-)[A-Za-z0-9]{20}[A-Za-z0-9_-]*",
        r"SG\.[A-Za-z0-9_-]{22}\.[A-Za-z0-9_-]{20,}",  # SendGrid
    ]
)
_PEM: Final = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY"
# A password can be guessed from its hash.
_HASH: Final = r"(?:\$(?:[156y]|2[aby]|apr1|argon2i?d?)|pbkdf2_sha256)\$[\w./]"
_WORD: Final = r"""["']?([^\s"']+)"""

# Each shape is a hint for RE2 and an exact pattern, whose one group is the credential.
# A repeat is either bounded or consumed by its match, so hostile text costs linear time.
_SHAPES: Final = [
    (_ISSUED, rf"(?<![A-Za-z0-9])({_ISSUED})"),
    (_PEM, rf"({_PEM}(?s:.*?)(?:-----END [A-Z ]{{0,40}}-----|\Z))"),
    (r"eyJ[\w-]{8,}\.[\w-]{2,}\.", r"(?<![\w-])(eyJ[\w-]{8,}+\.[\w-]{2,}+\.[\w.-]*)"),  # JWT
    (r"\d:AA[\w-]{30}", r"\d{8}:(AA[\w-]{30,})"),  # Telegram
    (
        r"(?i:bearer)(?: |%20)+[\w.~+/=-]{8}",
        r"\b(?i:bearer) {1,8}((?![A-Za-z][a-z]{0,18}(?:-[a-z]{1,12}){0,3}(?![\w~+/=-]))[\w.~+/=-]{8,})",
    ),
    (r"Basic +[\w+/]{8}", r"\bBasic {1,8}(?P<basic>[A-Za-z\d+/]{8,}+={0,2})"),
    (
        # A password in a URL, unless what follows the colon is a port.
        r":\\*/\\*/[^\s/:\"\[]*:(?:[^\d\s\"]|\d{6}|\d+[^\d\s\"\\/?#,])",
        r":\\{0,4}/\\{0,4}/[^\s/:\"?#\[]{0,256}+:(?!\d{1,5}[\\/?#,])"
        r"([^\s/\"]{1,512}|[^\s\"@]{1,128})@",
    ),
    (r":\\*/\\*/[\w-]{20,}@", r"https?:\\{0,4}/\\{0,4}/([\w-]{20,256})@"),  # a token as the user
    (r":[^\s:@\"]+@tcp\(", r"\w:([^\s:@\"]{1,128})@tcp\("),  # Go's MySQL driver
    (r":5432:", r":5432:[\w*-]{1,64}:[\w*.@-]{1,64}:(?![0-9a-f]{1,4}\b)([^\s\"]+)"),  # .pgpass
    (
        r"machine \S+(?:\s|\\+[rnt])+login ",
        rf"machine \S{{1,256}}\s{{1,16}}login \S{{1,256}}\s{{1,16}}password {_WORD}",
    ),
    (_HASH, rf"({_HASH}[\w$./+=,-]{{20,}})"),
    (r"jdbc:oracle:", r"jdbc:oracle:\w{1,8}:\w{1,128}/([^\s@]{1,128})@"),
    (r"[A-Z]_KEY|(?:[?&]|u0026)key=", r"(?:[A-Z]_KEY|[?&]key)=[\"']?(?P<key>[\w+/=-]{20,})"),
    (r"--user |curl[ .]", r"(?:--user|\bcurl\b[^\n]{0,200}? -u) [\"']?[^\s:]{1,128}:([^\s\"']+)"),
    (r"mysql|mariadb", rf"\b(?:mysql|mariadb)\w{{0,8}}(?: [^\n]{{0,200}}?)? -p{_WORD}"),
    (
        r"sshpass|docker login|redis-cli",
        rf"\b(?:sshpass|docker login|redis-cli)[^\n]{{0,200}}? -[pa] {_WORD}",
    ),
    (r"(?i:identified (?:by '|with ))", r"\b(?i:identified (?:with \w{1,32} )?by) '([^'\n]{1,256})'"),
    (r"[Aa]uth ?=? ?\(", r"[Aa]uth ?=? ?\([\"'][^\"'\n]{1,128}[\"'], ?[\"']([^\"'\n]{1,256})"),
]
_SHAPE_HINT: Final = "|".join(hint for hint, _ in _SHAPES)
_SHAPE: Final = "|".join(exact for _, exact in _SHAPES)
_SHAPE_LEAD: Final = 8  # a shape starts at most so many characters before its hint
_VERBS: Final = "is|was|has|been|will|be|now|set|reset|changed|updated|provided|to"
_BREAK: Final = r"(?:[\r\n]|\\+[rn])"
# What starts a value, and so is not "https://" or "?". RE2 cannot look ahead.
_NO_LINK: Final = r"(?-i:[^ ?h]|h(?:[^t]|t[^t]|tt[^p]|ttps?[^s:]|ttpss|ttps?:/?[^/]|[tps:/]{0,6}$))"
_SIGNS: Final = "|".join(
    [
        rf"[:=] *{_NO_LINK}|(?:%|\\u00)3[ADad]|\\u662f|\\u4e3a|\\uff1[ad]",
        "[>\uff1a\uff1d是为]",
        rf"""["'] (?:value|id|name|class)=|</(?:name|key)|{_BREAK}+ *value:""",  # the name is a label
        r"""["'](?:,|(?:\s|\\+[rn])*[)\]}])|\)(?:\s|\\+[rn])*values""",  # an item
        rf"[|│┃\t]|\\t|[,;](?:[^ ]| \w+(?:[,;]|{_BREAK}))|  \S",  # a cell
    ]
)
_SIGN_HINT: Final = rf"""(?:[\\"'\]*` \t\xa0]|\\t|(?:%|\\u00)(?:2[027]|a0))*(?:{_SIGNS})"""
_TOLD_HINT: Final = rf"(?: (?:for|of) \S+(?: \w+)?)?(?: (?:{_VERBS}))*:? +"
_PANDAS_HINT: Final = r"(?: +\w+){1,6}(?:\n|\\+n)0 "  # its headers may stand one space apart
_LAST_CELL_HINT: Final = r"""(?:^|"|(?:[,;|\t]|\\t|\S  )[ *`]*(?:\w+ )?)[ \\"]*[\w.-]*?"""
_PASSWORD: Final = r"pass(?:word|wd|phrase)|requirepass|密码|\\+u5bc6\\+u7801"
_CODE: Final = "cv[vc]2?|security.code|pin|otp"
_NAMED: Final = (  # the one group that matches is the name
    rf"""(?i:({NAMES})(?:{_SIGN_HINT}|{_TOLD_HINT}(?:\\*["'`]|[^\s"\\]{{12}})|{_PANDAS_HINT})"""
    rf"""|({_PASSWORD}|{_CODE}){_TOLD_HINT}[^\s"]*\d|--[a-z_-]*?({NAMES}) """
    rf"""|{_LAST_CELL_HINT}({NAMES})[\\"*` ]*{_BREAK})"""
)
HINT: Final = f"{_SHAPE_HINT}|{_NAMED}"

_VALUE: Final = (
    r"(?:[bu]?(?P<quote>\\{0,7}[\"'`])"
    r"|(?P<bare>[^\s\"'\\&,;<>){}\[\]?=][^\s\"'\\&,;<>}\]]*))"
)
_THEN_VALUE: Final = (  # the name is itself a value, as in {"name": "Cookie", "value": ...}: JSON, YAML, XML
    r",\s*+\\*+[\"'][Vv]alue\\*+[\"']|\r?\n\s*+value(?=:)|</(?:name|key)>\s*+<(?:value|string)(?=>)"
    r"|(?<=[\"'] )(?:\w{1,16}=\\*+\"[^\"]{0,64}\" ){0,4}value(?==)"
)
_ASSIGNED: Final = (
    rf"[\\\"'\]*` \t]*+(?:{_THEN_VALUE})?"
    r"(?P<sign>: str =|=>|:=|[:=>])(?:\*\*(?= )| [|>]-?(?=\r?\n))?[ \t]{0,16}+"
    r"(?P<below>\r?\n\s{0,64}+)?(?!\[masked )(?:\[\s{0,64}(?=[\\\"'])|<!\[CDATA\[)?"
)
_TOLD: Final = (
    r"(?i:(?: (?:for|of) [^\s:]{1,64}(?: \w{1,16})??)?"
    rf"(?P<verb>(?: (?:{_VERBS})\b){{1,5}}:? {{1,4}}"
    r"|: |(?:[是为]|\\+u662f|\\+u4e3a):? ?)| {1,4})(?!\[masked )"
)
_NO_VALUE: Final = (  # words, links, variables and code that stand where a credential might
    r"(?i:null|none|true|false|undefined|required|optional|str|string)[.):]*\Z|`?https?://|[*|]+-?\Z"
    r"|\$(?:[A-Z_]+\Z|[{(])|[a-z_]+(?:\.[a-z_]+)+[\[(]"
)
_REST_OF_LINE: Final = r"(?:[^\r\n\"'\\]|(?<==)\"[^\r\n\"]{0,512}\")*+"


def find_credentials(text: str, windows: list[Span], *, as_written: bool) -> Spans:
    """Those whose name or first characters are in a window. Each is followed as far as it goes."""
    from execproof.policies.functions.credential_literals import find_in_literals
    from execproof.policies.functions.credential_tables import find_in_tables

    names = list(_names(text, windows))
    yield from _by_shape(text, windows)
    yield from _by_name(text, names)
    if as_written:  # these read escapes themselves
        yield from find_in_tables(text, names)
        yield from find_in_literals(text, names)


def _names(text: str, windows: list[Span]) -> Spans:
    """RE2 is slow to say where a group is. One match may end on the first letter of the next."""
    match = compiled(_NAMED, re.ASCII).match
    for first, last in windows:
        for start, end in scan(_NAMED, text[first:last]):
            for named in filter(None, [match(text, first + start, last), match(text, first + end - 1, last)]):
                name = named.span(named.lastindex or 0)
                if not text.endswith("[masked secret]", 0, name[1] + 1):
                    yield name


def _by_shape(text: str, windows: list[Span]) -> Spans:
    position = 0
    for first, last in windows:
        for start, end in places(_SHAPE_HINT, text[first:last]):
            position = max(position, first + start - _SHAPE_LEAD)
            match = compiled(_SHAPE, re.ASCII).match
            while position < first + end:
                shape = match(text, position)
                position = shape.end() if shape else position + 1
                if shape and _is_real(shape):
                    yield shape.span(shape.lastindex or 0)


def _by_name(text: str, names: list[Span]) -> Spans:
    position = 0
    for start, end in names:
        if start >= position:
            start -= len(compiled(r"[^\w-]").split(text[max(0, start - 24) : start])[-1])
            if span := _assigned(text, start, end) or _told(text, start, end):
                position = span[1]
                yield span


def _is_real(shape: re.Match[str]) -> bool:
    found = shape[shape.lastindex or 0]
    if shape.lastgroup == "basic":  # "Basic Economy" spells no user:password
        from base64 import b64decode

        return b":" in (pair := b64decode(found[: len(found) // 4 * 4] + "==")) and pair[:4].isascii()
    if shape.lastgroup == "key":  # any key may be a name or a path, but those are not this mixed
        return bool(re.search(r"\d[A-Za-z]+\d+[A-Za-z]+\d", found)) and "/" not in found[:16]
    return not found.startswith("[masked")


def _assigned(text: str, start: int, end: int) -> Span | None:
    """The credential in `name=value`, `name: value` or `<name>value`, given where the name is."""
    name, value = text[start:end], compiled(_ASSIGNED + _VALUE).match(text, end)
    if not value or (value["sign"] == ">" and text[start - 1 : start] not in ("<", ":") and text[end] != "<"):
        return None
    span = _span(text, value)
    found = text[span[0] : min(span[1], span[0] + 256)]
    if value["quote"]:
        return span if is_credential(name, found) else None
    if compiled(_NO_VALUE).match(found) or not is_credential(name, found):
        return None
    if value["below"] and (is_plain_word(found) or not re.fullmatch(r"[^=]{5,}[^:]=*", found)):
        return None  # the value is empty, and the next line is about something else
    if value["sign"] != ":":
        return span
    is_header = name.lower().endswith(("authorization", "cookie"))
    is_phrase = is_plain_word(found) and text.startswith((" ", ", "), span[1])
    is_scheme = found.lower() in ("basic", "bearer", "digest", "token", "apikey", "negotiate", "ntlm")
    if is_phrase and not is_scheme and compiled(r"[A-Za-z] \Z").search(text, max(0, start - 2), start):
        return None  # "Forgot your password: click here"
    rest = compiled(_REST_OF_LINE).match(text, span[1]) if is_header or is_phrase else None
    return (span[0], rest.end()) if rest else span


def _told(text: str, start: int, end: int) -> Span | None:
    """The credential in "my password is ...", `PASSWORD '...'` or `--token ...`."""
    name, value = text[start:end], compiled(_TOLD + _VALUE).match(text, end)
    if not value:
        return None
    first, last = _span(text, value)
    found = text[first : min(last, first + 256)]
    if value["quote"]:  # with a space, the quote may as well close the text that the name stands in
        is_one = last < len(text) and " " not in found and any(map(str.isalnum, found))
        return (first, last) if is_one and is_credential(name, found) else None
    trailing = len(found) - len(found.rstrip(".:)"))
    found, last = found[: len(found) - trailing], last - trailing
    if name.startswith("--"):
        is_one = not found.startswith("-")
    elif compiled(rf"(?i)(?:{_CODE})\Z").search(name):
        is_one = found.isdigit() and (len(found) in (3, 4) or name.lower() in ("pin", "otp"))
    else:  # a word in a sentence has no digit, and a date or a count is not a credential
        is_mixed = re.search(r"\d", found) and not re.fullmatch(r"[\d:./-]*[:./-]\w*|\d{1,5}", found)
        is_password = compiled(f"(?i){_PASSWORD}").search(name)
        is_one = bool(is_mixed) and len(found) >= (12 if not is_password else 6 if value["verb"] else 8)
    is_one &= not compiled(_NO_VALUE).match(found)
    return (first, last) if is_one and is_credential(name, found) else None


def _span(text: str, value: re.Match[str]) -> Span:
    """Where a value lies. In JSON within JSON, its closing quote has backslashes of its own."""
    if not (quote := value["quote"]):
        return value.span("bare")
    start = position = value.end()
    while (found := text.find(quote[-1], position)) >= 0:
        between = text[position:found]
        backslashes = len(between) - len(between.rstrip("\\"))
        if backslashes % (2 * len(quote)) == len(quote) - 1:
            return start, found - len(quote) + 1
        position = found + 1
    return start, len(text)
