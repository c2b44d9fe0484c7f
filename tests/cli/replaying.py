"""What the tests of `draftgram replay` share."""

import functools
import json
from pathlib import Path

import pytest

import draftgram as dg
from draftgram.cli import replay
from draftgram.cli.inputs import load_tokenizer
from draftgram.cli.main import main
from tests.conftest import MODEL

# Twelve tokens each, all different.
COUNTING = " one two three four five six seven eight nine ten eleven twelve"
COLOURS = " red green blue black white pink brown grey purple orange yellow gold"


@pytest.fixture(autouse=True)
def quick_start(tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        replay, "load_tokenizer", lambda name: tokenizer if name == MODEL else load_tokenizer(name)
    )
    monkeypatch.setattr(replay, "Drafter", functools.partial(dg.Drafter, history_bytes=1 << 20))


def conversation(*texts, **fields):
    turns = zip(texts[::2], texts[1::2], strict=True)
    return {"turns": [{"prompt": prompt, "response": reply} for prompt, reply in turns], **fields}


def run(records, options=""):
    lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
    Path("trace.jsonl").write_text("".join(line + "\n" for line in lines))
    return main(["replay", "trace.jsonl", "--tokenizer", MODEL, "--device=cpu", *options.split()])


@pytest.fixture
def report(capsys):
    def read(records, options=""):
        assert run(records, f"--json {options}") == 0
        return json.loads(capsys.readouterr().out)

    return read
