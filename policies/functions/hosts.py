"""The policy function `host(url)`.

URL parsers repair odd input in different ways, and the tool's parser is unknown. So this accepts only
the plain form on which they all agree, rather than ask any one of them.
"""

import re
from ipaddress import IPv4Address, IPv6Address

_SCHEME = re.compile(r"https?://", re.IGNORECASE | re.ASCII)
_AUTHORITY = re.compile(
    r"(?:[\w.~%-]++(?::[\w.~%!$*+=-]*+)?@)?(?P<host>\[[0-9A-Fa-f:.]++\]|[\w.-]++)(?::(?P<port>\d{1,5}))?"
    r"(?:[/?#][^\x00-\x1f\x7f]*+)?",
    re.ASCII,
)
_NAME = re.compile(r"[\w-]{1,63}(?:\.[\w-]{1,63})*")
_NUMERIC_LABEL = re.compile(r"\d+|0x[0-9a-f]*")  # WHATWG URL, "ends in a number"


def host(url: object) -> str:
    """The host that an HTTP or HTTPS URL reaches: lower case, without port, brackets or final dot."""
    if not isinstance(url, str):
        raise ValueError("host() needs a string")
    scheme = _SCHEME.match(url)
    if not scheme:
        raise ValueError("host() needs a URL that starts with http:// or https://")
    parts = _AUTHORITY.fullmatch(url, scheme.end())
    if not parts or int(parts["port"] or 0) > 65535:
        raise ValueError("host() refuses a URL that clients could read differently")
    name = parts["host"].lower().removesuffix(".")
    try:
        if name.startswith("["):
            address = IPv6Address(name[1:-1])
            return str(address.ipv4_mapped or address)
        if _NUMERIC_LABEL.fullmatch(name.rpartition(".")[2]):
            return str(IPv4Address(name))
    except ValueError:
        raise ValueError("host() refuses an IP address that is not in standard notation") from None
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError("host() refuses a malformed host name")
    return name
