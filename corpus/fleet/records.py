"""Format 1 of a store's records. All numbers are little-endian.

    checksum   uint32   CRC-32 of all that follows
    writer     uint64   lets a drafter pass over its own records
    salt       int64    the namespace
    fragments  uint32
    tokens     uint32   the sum of the fragments' counts
    table      a FRAGMENT for each fragment
    text       int32    for each fragment, its lead-in and then its tokens

A fragment is a stretch of one response. Its lead-in is the 18 tokens before it, or all that the
response has, so it is of use even after the records before it are gone.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LEAD_IN = 18
MAX_FRAGMENT_TOKENS = 256
MAX_RECORD_TOKENS = 1024

FRAGMENT = np.dtype([("response", "<u8"), ("start", "<u4"), ("count", "<u4")])
_FRAGMENT = struct.Struct("<QII")
_HEAD = struct.Struct("<QqII")
_TABLE_OFFSET = 4 + _HEAD.size


class Record(NamedTuple):
    writer: int
    salt: int
    tokens: int
    table: bytes
    text: bytes


class RecordBuilder:
    def __init__(self, writer: int, salt: int) -> None:
        self.tokens = 0
        self._writer, self._salt = writer, salt
        self._table: list[bytes] = []
        self._texts: list[bytes] = []

    def add(self, response: int, start: int, count: int, text: bytes) -> None:
        self._table.append(_FRAGMENT.pack(response, start, count))
        self._texts.append(text)
        self.tokens += count

    def pack(self) -> bytes:
        head = _HEAD.pack(self._writer, self._salt, len(self._table), self.tokens)
        body = b"".join([head, *self._table, *self._texts])
        return zlib.crc32(body).to_bytes(4, "little") + body


def unpack(data: bytes) -> Record | None:
    """None if it is damaged. `Fragments.of` checks the rest."""
    if len(data) < _TABLE_OFFSET or zlib.crc32(data[4:]) != int.from_bytes(data[:4], "little"):
        return None
    writer, salt, fragments, tokens = _HEAD.unpack_from(data, 4)
    text_offset = _TABLE_OFFSET + fragments * FRAGMENT.itemsize
    is_sound = 0 < fragments <= tokens <= MAX_RECORD_TOKENS and text_offset < len(data)
    if not is_sound or len(data) % 4 or not salt:
        return None
    return Record(writer, salt, tokens, data[_TABLE_OFFSET:text_offset], data[text_offset:])


class Fragments(NamedTuple):
    """The fragments of several records, side by side."""

    table: NDArray[Any]
    salts: NDArray[np.int64]
    lead_ins: NDArray[np.int64]
    offsets: NDArray[np.int64]
    """Where each one's lead-in starts in `text`, and then where the text ends."""
    text: NDArray[np.int32]

    @classmethod
    def of(cls, records: Sequence[Record], vocab_size: int) -> tuple[Fragments, list[Record]]:
        """Also returns the records that were left out, because their parts do not fit together."""
        fragments = cls._joined(records)
        if fragments._fit(records, vocab_size):
            return fragments, []
        fits = [cls._joined([record])._fit([record], vocab_size) for record in records]
        sound = [record for record, fit in zip(records, fits, strict=True) if fit]
        return cls._joined(sound), [r for r, fit in zip(records, fits, strict=True) if not fit]

    @classmethod
    def _joined(cls, records: Sequence[Record]) -> Fragments:
        table = np.frombuffer(b"".join([record.table for record in records]), FRAGMENT)
        text = np.frombuffer(b"".join([record.text for record in records]), "<i4")
        salts = np.array([record.salt for record in records], np.int64).repeat(_rows(records))
        lead_ins = np.minimum(table["start"], LEAD_IN).astype(np.int64)
        offsets = np.concatenate([[0], np.cumsum(lead_ins + table["count"])])
        return cls(table, salts, lead_ins, offsets, text)

    def _fit(self, records: Sequence[Record], vocab_size: int) -> bool:
        if not records:
            return True
        ends, counts = np.cumsum(_rows(records)), self.table["count"]
        sums = np.cumsum([(len(record.text) // 4, record.tokens) for record in records], axis=0)
        return bool(
            counts.min() > 0
            and counts.max() <= MAX_FRAGMENT_TOKENS
            and np.array_equal(self.offsets[ends], sums[:, 0])
            and np.array_equal(np.cumsum(counts)[ends - 1], sums[:, 1])
            and self.text.view(np.uint32).max() < vocab_size
        )


def _rows(records: Sequence[Record]) -> list[int]:
    return [len(record.table) // FRAGMENT.itemsize for record in records]
