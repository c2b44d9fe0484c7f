"""Reads the one string that names a store and its retention."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from draftgram.corpus.paths import PathLike
from draftgram.kernels.errors import InputError

_REDIS_SCHEMES = ("redis", "rediss", "unix")
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]*(?=://)|rediss?(?=:)|unix(?=:))", re.IGNORECASE)
_SERVER_ADDRESS = re.compile(r"[^/]+:[0-9]{2,5}(/[0-9]*)?|[^/]*:[^/]*@.*")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Retention(NamedTuple):
    tokens: int = 32_000_000
    seconds: float = 7 * _SECONDS["d"]


@dataclass(frozen=True)
class Location:
    label: str
    """For messages: a file's path, or a URL without its user, password and options."""
    retention: Retention
    url: str | None = field(default=None, repr=False)
    """For redis-py. None for a file."""
    name: str = "default"
    """Tells the stores of one Redis database apart."""
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def redacted(self, message: object) -> str:
        text = str(message)
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text


def is_url(store: str) -> bool:
    return bool(_SCHEME.match(store))


def parse_location(store: PathLike) -> Location:
    """No error quotes a URL, any part of which may be a misplaced password."""
    text = os.fspath(store) if isinstance(store, os.PathLike) else store
    if not isinstance(text, str):
        raise InputError(f"a history store must be a path or a URL, not {type(store).__name__}")
    address, _, query = text.partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    retention = _take_retention(options)
    if scheme := _SCHEME.match(text):
        return _redis_location(scheme[1].lower(), address.strip(), options, retention)
    if not address or "\0" in address:
        raise InputError("a history store's path is empty or holds a null character")
    if _SERVER_ADDRESS.fullmatch(address):
        raise InputError(
            "the history store looks like a server's address: start it with redis://, "
            "or with ./ if it is a file"
        )
    if options:
        raise InputError("a history store in a file takes only the options max_tokens and max_age")
    return Location(os.path.abspath(os.path.expanduser(address)), retention)


def _take_retention(options: dict[str, str]) -> Retention:
    retention = Retention()
    if (tokens := options.pop("max_tokens", None)) is not None:
        if not re.fullmatch(r"[1-9][0-9]{0,11}", tokens := tokens.replace("_", "")):
            raise InputError("a history store's max_tokens must be a whole number from 1 to 10^12")
        retention = retention._replace(tokens=int(tokens))
    if (age := options.pop("max_age", None)) is not None:
        match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd]?)", age)
        if not match or float(match[1]) * _SECONDS[match[2]] < 1:
            raise InputError(
                "a history store's max_age must be a second or more, as in 90s, 30m, 12h or 7d"
            )
        retention = retention._replace(seconds=float(match[1]) * _SECONDS[match[2]])
    return retention


def _redis_location(
    scheme: str, address: str, options: dict[str, str], retention: Retention
) -> Location:
    if scheme not in _REDIS_SCHEMES:
        raise InputError(
            f"a history store is a path, or starts with redis://, rediss:// or unix://, "
            f"not {scheme}://"
        )
    try:
        parts = urlsplit(address)
        is_socket = scheme == "unix"
        database = parts.path if is_socket else re.fullmatch(r"(/[0-9]*)?", parts.path)
        is_whole = database and not parts.fragment and "@" not in "".join(options)
        host = parts.netloc.rpartition("@")[2]
        if not is_whole or "://" not in address or parts.port == 0 or (is_socket and host):
            raise ValueError
    except ValueError:
        raise InputError(
            "a history store's URL must look like redis://[user:password@]host[:port][/database] "
            "or unix://[user:password@]/path, with any of / ? # @ in the password percent-encoded"
        ) from None
    name = options.pop("name", Location.name)
    if not re.fullmatch(r"[\w.-]{1,128}", name):
        raise InputError("a history store's name must be 1 to 128 letters, digits, ., _ or -")
    # An application's own URL may ask for text, but records are bytes.
    options.pop("decode_responses", None)
    passwords = [unquote(parts.password or ""), parts.password]
    passwords += [value for option, value in options.items() if "password" in option]
    label = f"{scheme}://{host}{parts.path}" + (f"?name={name}" if name != Location.name else "")
    url = f"{address}?{urlencode(options, quote_via=quote)}"
    return Location(label, retention, url, name, tuple(filter(None, passwords)))
