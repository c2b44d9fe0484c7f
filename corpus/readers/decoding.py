"""From bytes to lines of text."""

from __future__ import annotations

import codecs
import io
import json
from collections.abc import Iterator
from typing import TypeAlias

import charset_normalizer

from draftgram.corpus.pacing import paced
from draftgram.kernels.errors import CorpusError

Line: TypeAlias = tuple[int, str]
"""Some whole lines, after the first one's number. A very long line comes in several parts."""

_BLOCK_CHARS = 1 << 14
_MAX_PART_CHARS = 1 << 20
_HEAD_BYTES = 4096
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")

# Bad bytes decode to a character that no text holds, so that their line can be named.
_BAD_BYTES = "\udfff"
_MARK_BAD_BYTES = "draftgram.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTES, error.end))


class NotText(CorpusError):
    """A file is binary from its start."""


def text_lines(name: str, stream: io.BufferedReader, encoding: str | None) -> Iterator[Line]:
    """Every line end becomes \\n. `encoding` holds for a file without a byte-order mark."""
    head = stream.peek()[:_HEAD_BYTES]
    found = json.detect_encoding(head)
    if found in _MARKED_ENCODINGS or not encoding:
        encoding = found
    if encoding == "utf-8" and b"\0" in head:
        # Unmarked UTF-16 that starts in another script than Latin, or no text at all.
        match = charset_normalizer.from_bytes(head, cp_isolation=["utf_16_le", "utf_16_be"]).best()
        encoding = match.encoding if match else encoding
    if found not in _MARKED_ENCODINGS and "\0" in head.decode(encoding, "replace"):
        raise NotText(f"{name} is binary; draftgram reads text, JSON and Parquet")

    text = io.TextIOWrapper(stream, encoding, _MARK_BAD_BYTES)
    number = 1
    try:
        for block in paced(iter(lambda: text.read(_BLOCK_CHARS), "")):
            # Counting only here spares a pass over the rest of a long line.
            ends = block.count("\n")
            block += (rest := text.readline(_MAX_PART_CHARS))
            is_sound = _BAD_BYTES not in block and "\0" not in block
            # The lines before a fault are still read.
            for part in [block] if is_sound else io.StringIO(block):
                if _BAD_BYTES in part:
                    raise UnicodeError
                if "\0" in part:
                    raise CorpusError(f"{name}, line {number}: a NUL character, which is not text")
                yield number, part.lstrip("\ufeff") if number == 1 else part
                number += ends + rest.endswith("\n") if is_sound else part.count("\n")
    except UnicodeError:
        raise CorpusError(
            f"{name}, line {number}: not valid {encoding.removesuffix('-sig').upper()}: save the "
            "file as UTF-8, or name its encoding (`encoding=`, `--encoding`)"
        ) from None
