import contextlib
import json

import pytest

from draftgram.cli.main import main
from draftgram.corpus.index.file import load_index
from tests.conftest import MODEL
from tests.corpus.file_tools import write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "ids.jsonl", "[1, 2, 3]\n[1, 2]\n")
    return tmp_path


def run(line):
    return main(["corpus", *line.split()])


def test_builds_an_index_that_loads_and_describes_it(folder, tokenizer, capsys):
    write(folder / "docs/a.md", "Some words.\n")
    write(folder / "docs/logo.png", b"\0\1\2")
    assert run(f"build docs ids.jsonl --tokenizer {MODEL} -o out") == 0
    assert "skipped 1 binary" in capsys.readouterr().err
    documents = [tokenizer.encode("Some words."), [1, 2, 3], [1, 2]]
    trie = load_index("out", len(tokenizer), tokenizer)
    assert [document.tolist() for document in trie.documents()] == documents

    assert run(f"info out --json --tokenizer {MODEL}") == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["version"], facts["documents"], facts["tokens"]) == (2, 3, trie.tokens)
    assert facts["tokenizer"] == MODEL.split("/")[1]


def test_token_ids_need_only_a_vocab_size(folder, capsys):
    assert run("build ids.jsonl --vocab-size 9 -o out") == 0
    assert "100%" in capsys.readouterr().err
    first = (folder / "out").read_bytes()
    assert run("build ids.jsonl --vocab-size 9 -o out") == 0
    assert (folder / "out").read_bytes() == first
    assert run("info out") == 0
    assert ["tokens", "5"] in map(str.split, capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build ids.jsonl -o out", "pass --tokenizer"),
        ("build ids.jsonl --vocab-size 0 -o out", "--vocab-size must be"),
        ("build ids.jsonl --tokenizer ./ -o out", "cannot load the tokenizer"),
        ("build ids.jsonl absent --vocab-size 9 -o out", "absent: No such file"),
        ("build ids.jsonl --vocab-size 9 -o absent/out", "folder is missing"),
        ("build ids.jsonl --vocab-size 9 -o ids.jsonl", "is no index"),
        ("build ids.jsonl --vocab-size 9 -o .", "is no index"),
        ("info ids.jsonl", "not a draftgram index"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(folder, capsys, line, cause):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert run(line) != 0
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    "line",
    [
        "build {0} --vocab-size 9 -o {0}/out",
        "build {0}/a.jsonl --vocab-size 9 -o out",
        "build ids.jsonl --tokenizer {0}/a.jsonl -o out",
        "info {0}/absent",
        "info out --{0}",
    ],
)
@pytest.mark.filterwarnings("always")
def test_names_cannot_steer_the_terminal(folder, capsys, line):
    name = "x\x1b]0;title\x07"
    write(folder / name / "a.jsonl", "{")
    write(folder / name / "b.jsonl", "[1]")
    with contextlib.suppress(SystemExit):
        run(line.format(name))
    printed = "".join(capsys.readouterr())
    assert "x\\x1b]0;title\\x07" in printed and "\x07" not in printed


def test_the_readers_options_are_flags(folder, capsys):
    write(folder / "logs/.gitignore", "*")
    write(folder / "logs/a.jsonl", '{"q": [1, 2], "got": {"ids": [3]}}')
    write(folder / "logs/b.jsonl", '{"q": [4], "got": {"ids": [5]}}')
    write(folder / "logs/c.txt", "needs a tokenizer")
    flags = (
        "--no-gitignore --include *.jsonl --exclude b.* --prompt-field q --response-field got.ids"
    )
    assert run(f"build logs {flags} --vocab-size 9 -o out") == 0
    documents = load_index("out", 9, None).documents()
    assert [document.tolist() for document in documents] == [[1, 2], [3]]
