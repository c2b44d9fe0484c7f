"""The values of `format` that are enforced. Each pattern admits valid strings only."""

from __future__ import annotations

_HEX = "[0-9A-Fa-f]"

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?(Z|[+-]{_MINUTE})"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_CALENDAR = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(low: int, high: int) -> str:
    if high == 0:
        return ""
    return f"({_GROUP}(:{_GROUP}){{{max(low - 1, 0)},{high - 1}}})" + ("" if low else "?")


_IPV6 = "|".join(
    [
        _groups(8, 8),
        *(f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8)),
        f"::([fF]{{4}}:)?{_IPV4}",
    ]
)

_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
# Six labels of 40 characters stay within the 253 that a name may have.
_HOST_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?"


def _uri_character(also: str) -> str:
    return rf"([\w.~!$&'()*+,;={also}-]|%{_HEX}{_HEX})"


_PATH = f"{_uri_character(':@/')}*"
_AUTHORITY = rf"//({_uri_character(':')}*@)?{_uri_character('')}*(:\d*)?(/{_PATH})?"
_TAIL = rf"(\?{_uri_character(':@/?')}*)?(#{_uri_character(':@/?')}*)?"
_URI = f"[A-Za-z][A-Za-z0-9+.-]*:({_AUTHORITY}|/?({_uri_character(':@')}{_PATH})?){_TAIL}"
_RELATIVE = (
    f"({_AUTHORITY}|/({_uri_character(':@')}{_PATH})?|{_uri_character('@')}+(/{_PATH})?)?{_TAIL}"
)
_NAME = rf"(\w|%{_HEX}{_HEX})+"
_VARIABLE = rf"{_NAME}(\.{_NAME})*(:[1-9]\d{{0,3}}|\*)?"
_POINTER = "(/([^~]|~[01])*)?"

FORMAT_PATTERNS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": rf"P({_CALENDAR}({_CLOCK})?|{_CLOCK}|\d+W)",
        "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
        "hostname": rf"{_HOST_LABEL}(\.{_HOST_LABEL}){{0,5}}",
        "ipv4": _IPV4,
        "ipv6": _IPV6,
        "uri": _URI,
        "uri-reference": f"{_URI}|{_RELATIVE}",
        "uri-template": (
            rf"([\w!#$&(-;=?@\[\]~]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
        ),
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "json-pointer": _POINTER,
        "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    }.items()
}
