import gzip
import io
import json
import lzma
import os
import random
import tarfile
import threading
from unittest.mock import Mock

import pytest
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

import draftgram as dg
from draftgram.corpus.readers import json_values, unpacking
from draftgram.corpus.readers.decoding import text_lines
from tests.corpus.file_tools import ByteTokenizer, jsonl, read_texts, write

TEXTS = ['Grüße, "world"', "two\nlines \u2028 😀", "第三"]
LINES = "".join(json.dumps(text, ensure_ascii=False) + "\n" for text in TEXTS)
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


SAVINGS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 LE unmarked": lambda text: text.encode("utf-16-le"),
    "UTF-16 BE unmarked": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines around": lambda text: f"\n \n{text}\n\t\n".encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: zstd.compress(text.encode()),
    "two gzips": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_as_people_save_it_loads_like_a_clean_one(tmp_path, saving):
    save = SAVINGS[saving]
    assert read_texts(write(tmp_path / "a.jsonl", save(LINES))) == TEXTS
    array = json.dumps(TEXTS, indent=2, ensure_ascii=False)
    assert read_texts(write(tmp_path / "a.json", save(array))) == TEXTS
    prose = "  Première ligne.\n\nSecond line."
    assert read_texts(write(tmp_path / "a.txt", save(prose + "\n"))) == [prose]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("prose", ["Привет, мир. Как дела?", "第三 第三个"])
def test_unmarked_utf_16_may_start_in_any_script(tmp_path, prose, encoding):
    assert read_texts(write(tmp_path / "a.txt", f"{prose}\n".encode(encoding))) == [prose]


USER, ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
CALL = {"type": "function", "function": {"arguments": "b"}}
PARTS = [{"type": "image_url", "image_url": {"url": "x"}}, {"type": "text", "text": "a"}]
LAYOUTS = {
    "blank lines": '"a"\n\n \n"b"',
    "empty documents": jsonl("", "a", [], {"text": ""}, "b"),
    "joined files": '\ufeff"a"\n\ufeff"b"\n',
    "text fields": jsonl({"id": 1, "text": "a", "tokens": 1}, {"content": "b"}),
    "pretty objects": '{\n "text": "a"\n}\n{\n "text": "b"\n}\n',
    "array of objects": jsonl([{"text": "a"}, {"text": "b"}]),
    "not finite": '[\n{"text": "a", "p": NaN},\n{"text": "b", "p": [\n-Infinity\n]}\n]',
    "one message a line": jsonl(USER, ASSISTANT),
    "request body": jsonl({"corpus_id": "x", "documents": ["a", "b"]}),
    "messages": jsonl({"messages": [USER, ASSISTANT]}),
    "bare messages": jsonl([USER, ASSISTANT]),
    "array of chats": jsonl([[USER], [ASSISTANT]]),
    "parts and calls": jsonl(
        [{"role": "user", "content": PARTS}, {**ASSISTANT, "content": None, "tool_calls": [CALL]}]
    ),
    "ShareGPT": jsonl({"conversations": [{"from": "gpt", "value": v} for v in "ab"]}),
    "ids": jsonl([97], {"input_ids": [98.0]}),
    "array of ids": jsonl([[97], [98]]),
    "chunks": jsonl([-(2**31), 97, -(2**31), -(2**31), 98], [-(2**31)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["a.jsonl", "A.JSON", "no-suffix", "a.txt"])
def test_reads_every_layout_under_any_name(tmp_path, layout, name):
    assert read_texts(write(tmp_path / name, LAYOUTS[layout])) == ["a", "b"]


@pytest.mark.parametrize("prose", ['"Hello," she said.', "[1] A note", "1\n2\n3", "{ braces }"])
def test_prose_that_starts_like_json_is_text(tmp_path, prose):
    assert read_texts(write(tmp_path / "a.txt", prose)) == [prose]


def test_guessing_the_format_reads_whole_records_and_hides_no_fault(tmp_path):
    texts = ["a\n" * 100_000, "1", "b"]
    assert read_texts(write(tmp_path / "a.dat", jsonl(*texts))) == texts
    with pytest.raises(dg.CorpusError, match="line 2: not valid UTF-8"):
        read_texts(write(tmp_path / "a.dat", jsonl(texts[0]).encode() + b"\xff"))


def test_options_override_the_guesses(tmp_path):
    assert read_texts(write(tmp_path / "a.json", '"a"'), format="text") == ['"a"']
    assert read_texts(write(tmp_path / "d/a.log", '"a"').parent, format="json") == ["a"]
    assert read_texts(write(tmp_path / "b", jsonl({"text": "x", "y": "a"})), field="y") == ["a"]
    assert read_texts(write(tmp_path / "c", "é€".encode("cp1252")), encoding="cp1252") == ["é€"]
    for option in ({"format": "csv"}, {"encoding": "nonesuch"}, {"encoding": "hex"}, {"field": 1}):
        with pytest.raises(dg.InputError):
            dg.read_corpus(tmp_path, **option)


def test_token_ids_need_no_tokenizer_but_text_does(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([1, 2**61], {"text": "x", "input_ids": [3]}))
    assert list(dg.read_corpus(path)) == [[1, 2**61], [3]]
    for name in ("b.jsonl", "b.txt"):
        with pytest.raises(dg.CorpusError, match=f"{name}.*needs a tokenizer"):
            list(dg.read_corpus(write(tmp_path / name, '"text"')))


@settings(max_examples=40)
@given(
    texts=st.lists(st.text(min_size=1), min_size=1, max_size=5),
    as_array=st.booleans(),
    escaped=st.booleans(),
    block=st.integers(1, 9),
)
def test_values_may_straddle_the_parts_of_a_long_line(texts, as_array, escaped, block):
    records = [{"text": text, "more": [None, False, -1.5e-9, 2**64]} for text in texts]
    lines = [json.dumps(record, ensure_ascii=escaped) for record in records]
    text = "[ " + ",\n".join(lines) + "]" if as_array else "\n".join(lines)
    parts = (
        (number, line[start : start + block])
        for number, line in enumerate(io.StringIO(text), 1)
        for start in range(0, len(line), block)
    )
    values = [value[:2] for value in json_values.json_values("", parts)]
    assert values == list(enumerate(records, 1))


@pytest.mark.parametrize("indent", [None, 1])
def test_long_records_read_as_python_reads_them(indent):
    rng = random.Random(0)
    text = "".join(rng.choices('a\\"\n😀é', k=200_000))
    records = [
        {
            "text": text,
            "ids": list(range(10**6, 10**6 + 40_000)),
            "more": {text: [{}, [], -1.5e-9]},
            "chat": [{"said": text[:size] + "\\"} for size in range(500)],
        },
        *({"text": text[:size]} for size in rng.choices(range(20_000), k=60)),
    ]
    stream = io.BufferedReader(io.BytesIO(json.dumps(records, indent=indent).encode()))
    values = json_values.json_values("", text_lines("", stream, None))
    assert [value for _, value, _ in values] == records


@pytest.mark.parametrize("name", ["a.json", "no-suffix"])
@pytest.mark.parametrize(
    ("saved", "texts"),
    [
        ('[{"text": "a"},\n{"text": "b"},\n]', ["a", "b"]),
        (
            '[{"text": "a", "p": [-Infinity, NaN]},\n{"text": "NaN,", "p": Infinity }]',
            ["a", "NaN,"],
        ),
        ('[{"text": "a", "cut": "\\ude00"},\n"b\\ud83d", "\\\\ud83d"]', ["a", "b?", "\\ud83d"]),
    ],
    ids=["trailing comma", "not finite", "half a pair"],
)
def test_arrays_are_read_as_people_save_them(tmp_path, name, saved, texts):
    assert read_texts(write(tmp_path / name, saved)) == texts


def test_a_record_has_a_limit_and_a_file_has_none(tmp_path, monkeypatch):
    monkeypatch.setattr(json_values, "MAX_RECORD_CHARS", 100_000)
    texts = ["a" * 90_000] * 5
    assert read_texts(write(tmp_path / "a.json", json.dumps(texts, indent=1))) == texts
    for record in ({"documents": texts}, ["".join(texts)]):
        with pytest.raises(dg.CorpusError, match="longer than 100,000"):
            read_texts(write(tmp_path / "a.json", json.dumps(record, indent=1)))


def test_running_out_of_memory_names_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(json_values, "_is_token_id", Mock(side_effect=MemoryError))
    with pytest.raises(dg.CorpusError, match=r"a\.jsonl: a record does not fit in memory"):
        read_texts(write(tmp_path / "a.jsonl", '["a"]'))


CHAT = [{"role": "user", "content": "u"}, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    ("record", "texts"),
    [
        ({"messages": CHAT, "params": {"prompt": "v2"}}, ["v2", "u", "a"]),
        ({"messages": CHAT, "request": {"messages": CHAT}}, ["u", "a"]),
        ({"content": ["one", "two"], "question": "Q"}, ["Q", "one", "two"]),
        ({"tokens": [65, 66], "question": "Q", "answer": "A"}, ["Q", "AB"]),
        ({"tokens": list(b"<q>a"), "prompt": "q", "response": "a"}, ["<q>a"]),
        ({"messages": ["m", "n"], "question": "Q", "answer": "A"}, ["Q", "A", "m", "n"]),
        ({"text": 3, "content": ["x"], "question": "Q"}, ["Q", "x"]),
        ({"messages": CHAT, "params": {"prompt": "u"}}, ["u", "a"]),
        ({"tokens": ["Q", "!"], "question": "Q!", "answer": "A"}, ["Q!", "A"]),
        ({"input_ids": [[65], [66]], "output_ids": [[67], [68]]}, ["A", "C", "B", "D"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no response")
def test_a_field_with_a_logs_name_hides_no_document(tmp_path, record, texts):
    assert read_texts(write(tmp_path / "a.jsonl", jsonl(record))) == texts


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (b"# a comment", "not valid JSON: a comment"),
        (b"[[4,5],,]", "a stray comma"),
        (b'{"text": "\\x41"}', "a bad escape"),
        (b"{text: 1}", "a key in double quotes"),
        (b'["1", "22"]', "without quotes"),
        (b'{"prompt": "a", "output_ids": ["1", "22"]}', "output_ids must hold integers"),
        (b'"cut off', "the line ends inside a string"),
        (b'{"text": "a"', "not valid JSON.* on line 30002"),
        (b'["a" "b"]', "expect ','"),
        (b'"caf\xe9"', "not valid UTF-8"),
        (b'"a\0"', "NUL"),
        (b'"\\ud83d"', "surrogate"),
        (b"42", "not a number"),
        (b"null", "not null"),
        (b'{"body": "a"}', "--field.*'body'"),
        (b'{"text": null}', "'text' must hold text"),
        (b'{"tokens": ["a"]}', "integers, not a string"),
        (b'{"role": "user", "body": "a"}', "no content"),
        (b'{"messages": [{"role": "user", "content": "a"}, {"content": "b"}]}', "no role"),
        (b'{"role": "user", "content": 1}', "must be text"),
        (b'{"role": "user", "tool_calls": [1]}', "tool_calls"),
        (b"[1, 2.5]", "integers, not 2.5"),
        (b"[1, 1e16]", "integers, not 1e"),
        (b"[1, true]", "not a boolean"),
        (b"[1, -100]", "-100 is negative"),
        (b"[1" + b"0" * 30 + b"]", "64 bits"),
        (b"[1" + b"0" * 5000 + b"]", "digits"),
        (b"[" * 50_000, "nested too deeply"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, record, cause):
    # The blank lines carry the fault past the first block.
    path = write(tmp_path / "a.jsonl", b'"ok"' + b" \r\n" * 30_000 + record + b'\n"ok"\n')
    with pytest.raises(dg.CorpusError, match=f"a.jsonl, line 30001: .*{cause}"):
        read_texts(path)


PACKED = gzip.compress(LINES.encode())
ARCHIVE = tar({"a.txt": b"a" * 2000})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no documents"),
        (b"[]\n", "no documents"),
        (b'["a",\n"b"', "ends inside a record or an array"),
        (PACKED[:-9], "truncated or damaged"),
        (PACKED[:-8] + b"\0" * 8, "truncated or damaged"),
        (zstd.compress(LINES.encode())[:-3], "truncated or damaged"),
        (ARCHIVE[:1500], "truncated or damaged"),
        (ARCHIVE[:2600], "truncated or damaged"),
        (gzip.compress(ARCHIVE)[:-4], "truncated or damaged"),
        (lzma.compress(b"a"), "binary"),
        (PNG, "binary"),
        (LINES.encode("utf-16")[:-1], "line 3: not valid UTF-16"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_an_unreadable_file_is_named(tmp_path, data, cause):
    with pytest.raises(dg.CorpusError, match=f"a.jsonl.*{cause}"):
        read_texts(write(tmp_path / "a.jsonl", data))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(dg.CorpusError, match="absent: No such file"):
        read_texts(tmp_path / "absent")


def test_a_records_length_is_bounded_but_not_an_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(json_values, "MAX_RECORD_CHARS", 1_200_000)
    assert len(read_texts(write(tmp_path / "a.json", json.dumps(["a" * 9999] * 250)))) == 250
    with pytest.raises(dg.CorpusError, match="line 2: the record is longer"):
        read_texts(write(tmp_path / "a.jsonl", jsonl("a", "b" * 3_000_000)))


def test_expansion_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "_FREE_EXPANSION_BYTES", 1 << 16)
    with pytest.raises(dg.CorpusError, match="expands to over 200 times"):
        read_texts(write(tmp_path / "a.jsonl.gz", gzip.compress(b" " * 2_000_000)))


def test_the_id_zero_may_stand_beside_a_separator(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([0, 1, -(2**31), 0]))
    assert list(dg.read_corpus(path)) == [[0, 1], [0]]


@pytest.mark.parametrize(
    ("record", "documents"),
    [
        ({"input_ids": [1, 2], "prompt": "q", "response": "a"}, [[1, 2]]),
        ({"input_ids": [1], "output_ids": [2]}, [[1], [2]]),
        ({"input_ids": [1], "response": "a"}, [[1]]),
        ({"input_ids": [1, 2], "labels": [-100, 2], "text": "t"}, [[1, 2]]),
    ],
)
def test_without_a_tokenizer_a_record_gives_all_of_its_ids(tmp_path, record, documents):
    assert list(dg.read_corpus(write(tmp_path / "a.jsonl", jsonl(record)))) == documents


def test_streams_and_reports_progress(tmp_path):
    path = write(tmp_path / "a.json", json.dumps(["a" * 1000] * 3000))
    calls = []
    documents = dg.read_corpus(path, ByteTokenizer(), progress=lambda *call: calls.append(call))
    next(documents)
    assert calls[-1][0] < path.stat().st_size / 2
    assert len(list(documents)) == 2999
    assert calls[-1] == (path.stat().st_size,) * 2


def test_reads_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[PACKED], daemon=True).start()
    assert read_texts(pipe) == TEXTS


FOLDER = {
    ".git/config": b"hidden",
    "a.md": b'"quoted"',
    "b/c.jsonl.gz": gzip.compress(b'"c"\n"d"\n'),
    "b/empty.py": b"",
    "b/logo.png": PNG,
    "data.json": b'[{"text": "e"}]',
    "package.json": b'{"name": "f"}',
}


@pytest.mark.parametrize("archived", [False, True])
def test_reads_a_folder_in_order(tmp_path, archived):
    if archived:
        path = write(tmp_path / "folder.tgz", gzip.compress(tar(FOLDER)))
    else:
        for name, data in reversed(FOLDER.items()):
            write(tmp_path / name, data)
        (tmp_path / "b/loop").symlink_to(path := tmp_path)
        os.mkfifo(tmp_path / "pipe")
    with (
        pytest.warns(UserWarning, match="skipped 1 binary.*logo.png"),
        pytest.warns(UserWarning, match="read 1 JSON file.* as text.*package.json"),
    ):
        assert read_texts(path) == ['"quoted"', "c", "d", "e", '{"name": "f"}']
