"""What the tests of corpus files share."""

import json
from pathlib import Path

import draftgram as dg

_SHAPES = Path(__file__).parent / "readers" / "shapes"
# Two conversations, one with a tool, in each shape that holds chats.
CHATS = sorted((_SHAPES / "chats").iterdir())
# One conversation, mostly as engines log it: rendered with the test model's template.
RENDERED = sorted((_SHAPES / "rendered").iterdir())


class ByteTokenizer:
    """One token for each byte of UTF-8, so that ids read back as text."""

    name_or_path = "bytes"

    def __len__(self):
        return 256

    def encode(self, text, add_special_tokens):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()

    def convert_ids_to_tokens(self, ids):
        return [f"<{token:02x}>" for token in ids]


def read_texts(path, **options):
    return [bytes(ids).decode() for ids in dg.read_corpus(path, ByteTokenizer(), **options)]


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path
