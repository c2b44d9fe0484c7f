"""A store on either back end: its header, who may use it, and erasing."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from draftgram.corpus.fleet.backend import POLL_SECONDS, START, Backend, Entry, Position, StoreFault
from draftgram.corpus.fleet.location import Location, is_url
from draftgram.corpus.fleet.records import unpack
from draftgram.corpus.fleet.sqlite_backend import SqliteBackend, is_database
from draftgram.corpus.tensor_file import tokenizer_fingerprint, tokenizer_name
from draftgram.kernels.errors import BackendError, CorpusError

FORMAT = "draftgram-history-store"
VERSION = 1
_SCANNED_AT_ONCE = 1024
_NOTICE_SECONDS = 10 * POLL_SECONDS


class Vocabulary(NamedTuple):
    size: int
    fingerprint: str = ""
    """Of the tokenizer, if one is known."""
    name: str = ""

    @classmethod
    def of(cls, size: int, tokenizer: Any) -> Vocabulary:
        return cls(size, tokenizer_fingerprint(tokenizer), tokenizer_name(tokenizer))


class Header(NamedTuple):
    version: int
    vocabulary: Vocabulary
    identity: str
    """Differs once the store has been lost and made anew."""
    epoch: str
    """Differs then too, and after every erasure."""
    total: int
    """The tokens ever appended."""
    last: Position


class HistoryStore:
    """A `StoreFault` may pass. Any other `CorpusError` is a refusal."""

    def __init__(self, location: Location) -> None:
        self.label, self.retention = location.label, location.retention
        self.backend = _backend(location)

    def read(self, after: Position = START, limit: int = 0) -> tuple[Header | None, list[Entry]]:
        """The header is None if there is no store yet."""
        fields, entries = self.backend.read(after, limit)
        return self._parsed(fields) if fields else None, entries

    def header(self) -> Header:
        if header := self.read()[0]:
            return header
        raise CorpusError(f"there is no history store at {self.label}")

    def join(self, vocabulary: Vocabulary) -> Header:
        """Creates the store if need be. The first drafter that has a tokenizer names it."""
        header = self.read()[0]
        if header:
            self.check(header, vocabulary)
        if not header or (vocabulary.fingerprint and not header.vocabulary.fingerprint):
            self.backend.complete_header(_new_header(vocabulary))
            if not (header := self.read()[0]):
                raise StoreFault(f"{self.label}: its header has vanished")
            self.check(header, vocabulary)
        return header

    def check(self, header: Header, vocabulary: Vocabulary) -> None:
        theirs = header.vocabulary
        if len({theirs.fingerprint, vocabulary.fingerprint} - {""}) > 1:
            name = f" ({theirs.name})" if theirs.name else ""
            raise CorpusError(f"the history store {self.label} is for another tokenizer{name}")
        if theirs.size != vocabulary.size:
            raise CorpusError(
                f"the history store {self.label} is for another vocabulary: its vocab_size is "
                f"{theirs.size}, not {vocabulary.size}"
            )

    def pages(self) -> Iterator[list[Entry]]:
        """Oldest first, up to about what was stored at the call."""
        end, position = self.header().total, START
        while entries := self.read(position, _SCANNED_AT_ONCE)[1]:
            yield entries
            position, first, _ = entries[-1]
            if first is not None and end <= first <= self.header().total:
                return

    def held_tokens(self) -> int:
        """From the oldest record to the end, with any namespaces that were erased in between."""
        header, entries = self.read(limit=1)
        return max(header.total - (entries[0].first or 0), 0) if header and entries else 0

    def erase(self, salt: int | None = None) -> int:
        """Erases one namespace, or all, and returns its tokens. A new epoch tells the drafters."""
        self.header()
        # Tokens that are still on their way here were meant for the old epoch, and are refused.
        self.backend.begin_epoch(secrets.token_hex(8))
        tokens = 0
        for entries in self.pages():
            records = {entry.position: unpack(entry.record) for entry in entries}
            # A damaged record may be anyone's.
            doomed = {at: r for at, r in records.items() if not r or salt in (None, r.salt)}
            if doomed:
                self.backend.delete(list(doomed))
            tokens += sum(record.tokens for record in doomed.values() if record)
        # Drafters may have taken in some of those meanwhile.
        self.backend.begin_epoch(secrets.token_hex(8))
        # A drafter drops what it has not sent when it notices, so let that be before we return.
        time.sleep(_NOTICE_SECONDS)
        return tokens

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.backend.close()

    def _parsed(self, fields: dict[str, str]) -> Header:
        if fields.get("format") != FORMAT:
            raise CorpusError(f"{self.label} is not a history store")
        try:
            if (version := int(fields["version"])) > VERSION:
                raise CorpusError(
                    f"the history store {self.label} has format version {version}, newer than the "
                    f"{VERSION} that this release reads: upgrade draftgram"
                )
            tokenizer = fields.get("tokenizer", ""), fields.get("tokenizer_name", "")
            vocabulary = Vocabulary(int(fields["vocab_size"]), *tokenizer)
            identity, epoch, total = fields["identity"], fields["epoch"], int(fields["total"])
            return Header(version, vocabulary, identity, epoch, total, fields["last"])
        except (KeyError, TypeError, ValueError):
            raise StoreFault(f"{self.label}: its header is damaged") from None


def is_store(name: str) -> bool:
    """Tells a store from a corpus file. A pipe is not looked into, as that would use it up."""
    if is_url(name):
        return True
    path = name if os.path.exists(name) else name.partition("?")[0]
    return os.path.isfile(path) and is_database(path)


def _new_header(vocabulary: Vocabulary) -> dict[str, str]:
    tokenizer = {"tokenizer": vocabulary.fingerprint, "tokenizer_name": vocabulary.name}
    return {
        "format": FORMAT,
        "version": str(VERSION),
        "vocab_size": str(vocabulary.size),
        **(tokenizer if vocabulary.fingerprint else {}),
        "identity": secrets.token_hex(8),
        "epoch": secrets.token_hex(8),
        "total": "0",
        "last": START,
    }


def _backend(location: Location) -> Backend:
    if location.url is None:
        return SqliteBackend(location.label)
    try:
        from draftgram.corpus.fleet.redis_backend import RedisBackend
    except ImportError:
        raise BackendError("redis-py is missing: install draftgram[redis]") from None
    return RedisBackend(location)
