"""Texts become tokens in batches, and long ones are cut first."""

import copy
import itertools

import pytest

import draftgram as dg
from draftgram.corpus.readers import tokenizing
from draftgram.corpus.readers.files import tokenize_documents
from tests.corpus.file_tools import ByteTokenizer, jsonl, read_texts, write

TEXTS = ['Naïve, "quoted"', "a\nb \u2028 🙂", "東京"]


def test_long_text_is_cut_at_paragraphs(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "MAX_TEXT_CHARS", 16)
    path = write(tmp_path / "a.txt", "one two three\n\nfour five\n" + "x" * 20)
    assert read_texts(path) == ["one two three", "four five", "x" * 15, "x" * 5]


def test_a_long_record_is_cut_too_and_keeps_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "MAX_TEXT_CHARS", 16)
    path = write(tmp_path / "a.jsonl", jsonl("a", "one two three four five", "b"))
    assert read_texts(path) == ["a", "one two three", " four five", "b"]


def test_batches_equal_the_tokenizers_own_encoding(tokenizer):
    texts = [f"{text} number {n} <|im_end|>" for n in range(200) for text in TEXTS]
    expected = tokenizer(texts, add_special_tokens=False).input_ids
    assert list(tokenize_documents(["", *texts], tokenizer)) == expected

    truncating = copy.deepcopy(tokenizer)
    truncating(["a server's own call"], truncation=True, max_length=2)
    assert list(tokenize_documents(texts[:3], truncating)) == expected[:3]


def test_tokenizes_an_endless_source():
    assert next(tokenize_documents(itertools.repeat("a"), ByteTokenizer())) == [97]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [(["a", None], "document 1: expected text"), (["\ud800"], "surrogate"), ("a", "one string")],
)
def test_a_bad_text_is_named(texts, cause):
    with pytest.raises(dg.CorpusError, match=cause):
        list(tokenize_documents(texts, ByteTokenizer()))
