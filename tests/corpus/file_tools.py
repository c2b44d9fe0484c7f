"""What the tests of corpus files share."""

import draftgram as dg


class ByteTokenizer:
    """One token for each byte of UTF-8, so that ids read back as text."""

    name_or_path = "bytes"

    def __len__(self):
        return 256

    def encode(self, text, add_special_tokens):
        return list(text.encode())

    def convert_ids_to_tokens(self, ids):
        return [f"<{token:02x}>" for token in ids]


def read_texts(path, **options):
    return [bytes(ids).decode() for ids in dg.read_corpus(path, ByteTokenizer(), **options)]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path
