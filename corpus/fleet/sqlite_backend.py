"""A store in an SQLite file, for the drafters of one machine."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote

from draftgram.corpus.fleet.backend import (
    START,
    TIMEOUT_SECONDS,
    Append,
    Entry,
    Page,
    Position,
    StoreFault,
    StoreFull,
)
from draftgram.corpus.fleet.location import Retention
from draftgram.kernels.errors import CorpusError

_TABLES = (
    "header (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "records (position INTEGER PRIMARY KEY AUTOINCREMENT,"
    " stored_at REAL, first INTEGER, record BLOB)",
)
_HEADER = "SELECT CAST(name AS TEXT), CAST(value AS TEXT) FROM header"
_READ = """SELECT position, first, CAST(record AS BLOB) FROM records
    WHERE position > ? ORDER BY position LIMIT ?"""
_OLDEST_KEPT = """SELECT position FROM records
    WHERE first BETWEEN ? AND ? AND stored_at >= ? ORDER BY position LIMIT 1"""
# Other writers wait for a deletion, so a long one is left for later calls to finish.
_TRIMMED_AT_ONCE = 20_000


class SqliteBackend:
    def __init__(self, path: str) -> None:
        if os.path.exists(path) and not os.path.isfile(path):
            raise CorpusError(f"{path} cannot be a history store: it is not a regular file")
        if not os.path.isdir(os.path.dirname(path)):
            raise CorpusError(f"{path} cannot be a history store: its folder is missing")
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._inode = 0

    def read(self, after: Position, limit: int) -> Page:
        if not os.path.exists(self._path):
            return Page({}, [])
        with self._transaction() as database:
            if not self._has_tables(database):
                return Page({}, [])
            header = dict(database.execute(_HEADER))
            return Page(header, _entries(database, int(after), limit) if limit else [])

    def complete_header(self, fields: Mapping[str, str]) -> None:
        with self._connected(create=True) as database:
            database.execute("PRAGMA journal_mode = WAL")
        with self._transaction("IMMEDIATE") as database:
            for table in _TABLES:
                database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            database.execute("DELETE FROM records WHERE NOT EXISTS (SELECT * FROM header)")
            database.executemany("INSERT OR IGNORE INTO header VALUES (?, ?)", fields.items())

    def append(self, append: Append, retention: Retention) -> bool:
        """A transaction that fails has added nothing, so no receipt is kept."""
        with self._transaction("IMMEDIATE") as database:
            header = dict(database.execute(_HEADER))
            if header.get("epoch") != append.epoch:
                return False
            total, last, now = int(header["total"]), header.get("last", START), time.time()
            for tokens, record in append.records:
                row = now, total, record
                last = database.execute("INSERT INTO records VALUES (NULL, ?, ?, ?)", row).lastrowid
                total += tokens
            database.execute("REPLACE INTO header VALUES ('total', ?), ('last', ?)", (total, last))
            _trim(database, retention)
        return True

    def trim(self, retention: Retention) -> None:
        is_done = False
        while not is_done:
            with self._transaction("IMMEDIATE") as database:
                is_done = _trim(database, retention)

    def delete(self, positions: Sequence[Position]) -> None:
        with self._transaction("IMMEDIATE") as database:
            database.executemany("DELETE FROM records WHERE position = ?", zip(map(int, positions)))

    def begin_epoch(self, epoch: str) -> None:
        with self._transaction("IMMEDIATE") as database:
            database.execute("REPLACE INTO header VALUES ('epoch', ?)", (epoch,))
        with self._connected() as database:
            # Erased text must not stay behind in the write-ahead log.
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(sqlite3.Error):
                connection.close()

    def _has_tables(self, database: sqlite3.Connection) -> bool:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if tables and not tables >= {"header", "records"}:
            raise CorpusError(f"{self._path} is another program's database, not a history store")
        return bool(tables)

    @contextmanager
    def _transaction(self, kind: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        with self._connected() as database:
            database.execute(f"BEGIN {kind}")
            yield database
            # A read has nothing to commit, and could not if it has met a damaged page.
            database.execute("ROLLBACK" if kind == "DEFERRED" else "COMMIT")

    @contextmanager
    def _connected(self, create: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            if create:
                # Not a file that exists: closing it would drop the locks of this whole process.
                with suppress(FileExistsError):
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    os.close(os.open(os.path.realpath(self._path), flags, 0o600))
            yield self._connect()
        except BaseException as error:
            self.close()
            code = getattr(error, "sqlite_errorcode", None)
            if code == sqlite3.SQLITE_NOTADB:
                raise CorpusError(f"{self._path} is not a history store") from None
            if isinstance(error, sqlite3.Error | OSError):
                fault = StoreFull if code == sqlite3.SQLITE_FULL else StoreFault
                raise fault(f"{self._path}: {getattr(error, 'strerror', None) or error}") from None
            raise

    def _connect(self) -> sqlite3.Connection:
        """Follows the path, if the file has been deleted or replaced."""
        inode = os.stat(self._path).st_ino
        if self._connection is None or inode != self._inode:
            self.close()
            self._inode = inode
            self._connection = sqlite3.connect(
                _uri(self._path, "mode=rw"),
                TIMEOUT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
                uri=True,
            )
            # A power cut may lose the latest records, but damages nothing.
            self._connection.execute("PRAGMA synchronous = NORMAL")
            self._connection.execute("PRAGMA secure_delete = ON")
        return self._connection


def is_database(path: str) -> bool:
    """SQLite opens the file: our closing it would drop the locks of this whole process."""
    try:
        with closing(sqlite3.connect(_uri(path, "immutable=1"), uri=True)) as database:
            return bool(database.execute("PRAGMA page_count").fetchone()[0])
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT


def _uri(path: str, option: str) -> str:
    return f"file://{quote(os.fsencode(os.path.abspath(path)))}?{option}"


def _entries(database: sqlite3.Connection, after: int, limit: int) -> list[Entry]:
    """A stretch of damaged pages comes back as one empty record, at the position where it ends."""
    entries: list[Entry] = []
    skipped = 0
    while True:
        try:
            for position, first, record in database.execute(_READ, (after + skipped, limit)):
                first = first if isinstance(first, int) else None
                entries.append(Entry(str(position), first, record or b""))
            return [Entry(str(after + skipped), None, b""), *entries] if skipped else entries
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_CORRUPT or skipped > 1 << 40:
                raise
            if entries:
                return entries
            skipped = 2 * skipped + 1


def _trim(database: sqlite3.Connection, retention: Retention) -> bool:
    """Returns whether the retention is met."""
    total = int(dict(database.execute(_HEADER)).get("total", 0))
    bounds = total - retention.tokens, total, time.time() - retention.seconds
    (oldest,) = database.execute("SELECT min(position) FROM records").fetchone()
    if oldest is None:
        return True
    end = oldest + _TRIMMED_AT_ONCE
    kept = database.execute(_OLDEST_KEPT, bounds).fetchone()
    database.execute(
        "DELETE FROM records WHERE position < ?", (min(kept[0], end) if kept else end,)
    )
    return kept is not None and kept[0] <= end
