"""Finds card numbers and personal data. Each kind has a hint for RE2 and an exact finder.

A hint must match wherever its finder would, in a text and in that text's JSON encoding alike. A finder
takes the text and the key that it stands under, and yields spans. It reads only their close surroundings,
so it may be given a part of a long text.
"""

import re
from bisect import bisect_right
from functools import cache

from execproof.policies.functions.patterns import Spans, compiled

_DIGIT = r"[0-9\x{ff10}-\x{ff19}]"
_GAP = r"(?:[ ._/+\-\x{a0}\x{2009}-\x{2015}\x{202f}\x{3000}\x{ff0d}]|%20|\\+u[0-9a-f]{4}){1,3}"

_CARD_WORDS = r"card|\bcc|\bpan\b|visa|amex|maestro|卡"
_COMMON_CARD = (  # the ranges that the large networks issue from, with their lengths
    r"(?:4\d|5[1-5]|2[3-6]|6[025])\d{14}|(?:22[03-9]|27[01]|35[3-8]|64[4-9])\d{13}"
    r"|(?:222[1-9]|2720|352[89])\d{12}|3[47]\d{13}"
)
_RARE_CARD = (
    r"4\d{12}(?:\d{6})?|(?:2[27]|35|5[06-8]|6\d|8[12])\d{14}|3(?:0[0-59]|[689]\d)\d{11}(?:\d\d)?"
    r"|6\d{18}|62\d{15,16}|(?:1800|2131)\d{11}"
)
_OTHER_NUMBER = (  # what stands right before a number that is something else
    r"(?:(?<![A-Za-z])(?i:ids?|order|invoice|tracking|ref|reference|txn|transaction|ean|gtin|upc|sku|barcode"
    r"|isbn|imei|serial|amount|total|balance|size|bytes|discard|discarded)|[a-z]I[dD]s?)"
    r"(?i:[ _-]?(?:number|no|code|is))?[\W_]{0,8}\Z"
)
_SSN_WORDS = r"ssn|social.?security|national.?id|\bitin\b|tax.?id"
_PHONE_WORDS = r"phone|mobile|\bcell|\btel\b|\bfax|\bcall me|whatsapp|\bsms\b|电话|手机"


def _hint_for(words: str) -> str:
    """In JSON, a word at the start of a line follows the letter of an escape."""
    return "(?i:" + words.replace(r"|\b", r"|(?:\b|\\[nrt])") + r")[^0-9\x{ff10}-\x{ff19}]*"


CARD_HINT = (
    rf"(?:^\.?|[^0-9A-Z.]|\D\.|(?:\\u..|%)..|%B){_DIGIT}{{13}}"  # not a fraction, nor the tail of an IBAN
    rf"|{_DIGIT}{{4}}{_GAP}{_DIGIT}{{4,6}}{_GAP}{_DIGIT}{{4}}"
    rf"|\d{{8}} \d{{8}}|{_hint_for(_CARD_WORDS)}(?:{_DIGIT}(?:{_GAP}|, ?|\s+|(?:\\+[nrt])+)?){{12}}"
)
IBAN_HINT = r"[A-Za-z]{2}\d\d(?:[ \x{a0}-]?[A-Za-z0-9]){11}"
EMAIL_HINT = r"[^\s\"](?:@|%40|\x{ff20}|\\u0040)[^\s\"]+\."
NATIONAL_ID_HINT = (
    rf"{_DIGIT}{{3}}{_GAP}{_DIGIT}{{2}}{_GAP}{_DIGIT}{{4}}|{_DIGIT}{{17}}|{_hint_for(_SSN_WORDS)}{_DIGIT}{{9}}"
    r"|\d{6} \d{8} \d{3}"
)
PHONE_HINT = (
    rf"\+\d[\d ().-]{{6}}|\d{{3}}(?:\) ?|[ .-])\d{{3}}[ .-]\d{{4}}|1[3-9]\d{{9}}"
    rf"|{_hint_for(_PHONE_WORDS)}\d[\d ().-]{{6}}"
)


def _before(text: str, start: int, key: str) -> str:
    return text[start - 40 : start] if start >= 40 else f"{key} {text[:start]}"


def _introduced(words: str, text: str, start: int, key: str) -> bool:
    """Whether one of the words stands shortly before `start`, with no other number in between."""
    return compiled(rf"(?i)(?:{words})\D{{0,32}}\Z").search(_before(text, start, key)) is not None


def find_cards(text: str, key: str) -> Spans:
    """Numbers that pass the Luhn check. One in ten of all numbers does, so the rarer the form, the more
    the words before it count."""
    found = []
    for run in compiled(r"(?a)\d[\d\s.,_/+-]{10,}\d").finditer(text):  # far quicker than the patterns below
        if not compiled(r"9\d{3}(?: \d{4}){4,5} \d\d").fullmatch(run[0]):  # a US postal tracking number
            within = run.start(), run.end() + 3
            found += [*_cards_by_shape(text, key, within), *_cards_by_introduction(text, key, within)]
    accounts = list(find_ibans(text, key)) if any(not text[a:b].isdigit() for a, b in found) else []
    for start, end in found:
        index = bisect_right(accounts, (start, end))
        if not index or accounts[index - 1][1] < end:  # a spaced IBAN holds groups of four too
            yield start, end


def _cards_by_shape(text: str, key: str, within: tuple[int, int]) -> Spans:
    gap = r"(?: - | {1,3}|[._/+-])"
    grouped = rf"\d{{4}}{gap}(?:\d{{6}}{gap}\d{{4,5}}|\d{{4}}{gap}\d{{4}}{gap}\d{{1,4}}(?:{gap}\d{{3}})?)"
    apart = r"(?:(?<![^\W_])(?<!\d\.)|(?<=%B))"  # %B starts a magnetic stripe
    candidates = rf"(?a){apart}(?=(\d{{13,19}}|\d{{8}} \d{{8}}|{grouped})(?:(?![^\W_])|(?i:exp|cv[vc])))"
    for match in compiled(candidates).finditer(text, *within):
        is_other = compiled(_OTHER_NUMBER).search(_before(text, match.start(), key))
        yield from _card_at(match, _COMMON_CARD if is_other else f"{_COMMON_CARD}|{_RARE_CARD}")


def _cards_by_introduction(text: str, key: str, within: tuple[int, int]) -> Spans:
    candidates = r"(?a)(?<!\d)(?<!\d\.)(?=(\d(?:[ -]?\d){11,18}|\d{4}(?:(?:, ?|\s{1,4})\d{4}){3})(?!\d))"
    times = r"1[4-9]\d{11}(?:\d{3}){0,2}|(?:19|20)\d\d-?[01]\d-?[0-3]\d.*"
    for match in compiled(candidates).finditer(text, *within):
        if (
            _introduced(_CARD_WORDS, text, match.start(), key)
            and not compiled(times).fullmatch(match[1])
            and not compiled(_OTHER_NUMBER).search(_before(text, match.start(), key))
        ):
            yield from _card_at(match, r"0*[1-9]\d*")


def _card_at(match: re.Match[str], form: str) -> Spans:
    """The longest run of the match's leading groups that is a card: a security code may follow one."""
    digits, ends = "", []
    for group in compiled(r"\d+").finditer(match[1]):
        digits += group[0]
        if len(digits) >= 12:
            ends.append((digits, match.start(1) + group.end()))
    for number, end in reversed(ends):
        if compiled(form).fullmatch(number):
            from stdnum import luhn

            if luhn.checksum(number) == 0:
                yield match.start(1), end
                return


def find_ibans(text: str, key: str) -> Spans:
    for match in compiled(r"(?a)(?<![^\W_])(?=([A-Za-z]{2})\d\d[ -]?[^\W_]{4})").finditer(text):
        pattern = _iban_pattern(match[1].upper())
        if pattern and (whole := pattern.match(text, match.start())):
            from stdnum import iban

            if iban.is_valid(whole[0], check_country=False):
                yield whole.span()


@cache
def _iban_pattern(country: str) -> re.Pattern[str] | None:
    from stdnum import numdb

    structure = numdb.get("iban").info(country)[0][1].get("bban")  # type: ignore[no-untyped-call, unused-ignore]
    if not structure:
        return None
    length = sum(map(int, re.findall(r"\d+", structure)))
    return re.compile(rf"(?a)\w{{4}}(?:[ -]?[^\W_]){{{length}}}(?![^\W_])")


def find_emails(text: str, key: str) -> Spans:
    domain = r"(?:@|%40)(?:[^\W_][\w-]{0,62}+\.){1,8}(?:[A-Za-z]{2,24}|[^\W\d_]{2,24})"
    for match in compiled(domain).finditer(text):
        before = text[max(0, match.start() - 128) : match.start()]
        local = compiled(r"[\w.%+-]+(?:'[\w.]+)?").match(before[::-1])
        in_url = compiled(r"://[^\s/\"',]*\Z").search(before)
        if local and not in_url and not match[0].endswith((".png", ".jpg", ".svg", ".webp")):
            yield match.start() - local.end(), match.end()


def find_national_ids(text: str, key: str) -> Spans:
    """US social security and taxpayer numbers, and Chinese resident identity numbers."""
    american = r"(?a)(?<!\d)(?<!\d[.-])(?!000|666)\d{3}([ .-]?)(?!00)\d\d\1(?!0000)\d{4}(?!-?\d)"
    for match in compiled(american).finditer(text):
        if match[1] in ("-", " ") or _introduced(_SSN_WORDS, text, match.start(), key):
            yield match.span()
    chinese = r"(?a)(?<!\d)(?<!\d\.)[1-8]\d{5} ?(?:19|20)\d\d(?:0[1-9]|1[012])[0-3]\d ?\d{3}[\dXx](?!\d)"
    for match in compiled(chinese).finditer(text):
        from stdnum.iso7064 import mod_11_2

        number = match[0].replace(" ", "").upper()
        if mod_11_2.is_valid(number) or _introduced(f"{_SSN_WORDS}|身份证", text, match.start(), key):
            yield match.span()


def find_phones(text: str, key: str) -> Spans:
    """International numbers, North American and Chinese mobile ones, and any introduced as a phone."""
    candidates = r"(?a)(?<![\w.+-])\+?\(?\d(?:(?:[ .-]|[ .-]?\(|\)[ .-]?)?\d){6,15}(?: ?x\d{1,6})?(?!\w|:\d)"
    for match in compiled(candidates).finditer(text):
        number = match[0]
        if compiled(r"\d{4}-\d\d-\d\d|\d+\.\d+\Z|\d{3}-\d\d-\d{4}\Z").match(number):
            continue
        if (
            compiled(r"(?:(?:00)?1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}(?!\d)").match(number)
            or _introduced(_PHONE_WORDS, text, match.start(), key)
            or _is_dialable(number)
        ):
            yield match.span()


def _is_dialable(number: str) -> bool:
    is_international = number.startswith("+")
    if not is_international and not compiled(r"1[3-9]\d{9}").fullmatch(number):
        return False
    import phonenumbers

    try:
        parsed = phonenumbers.parse(number, "CN")
    except phonenumbers.NumberParseException:
        return False
    return (phonenumbers.is_possible_number if is_international else phonenumbers.is_valid_number)(parsed)
