import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import draftgram as dg
from draftgram.corpus.index import trie_check
from draftgram.corpus.index.file import index_header, is_index_file, load_index, save_index
from draftgram.corpus.index.trie import Trie
from draftgram.corpus.index.trie_build import build_trie
from draftgram.corpus.tensor_file import read_tensors, tokenizer_fingerprint, write_tensors
from tests.corpus.file_tools import ByteTokenizer, write
from tests.gpu.scenarios import version_1_indexes
from tests.reference import trie_build as reference

VERSION_1 = Path(__file__).parent / "data/index-v1.safetensors"
DOCUMENTS = [b"the kettle is on the stove", b"the kettle is on the shelf", b"tea"]
TOKENIZER = ByteTokenizer()


def build(documents=DOCUMENTS, vocab_size=256):
    return build_trie(np.array(reference.text_of(documents), np.int32), vocab_size)


def equal(first, second):
    return all(map(torch.equal, first, second))


@pytest.fixture
def index(tmp_path):
    save_index(tmp_path / "tea.index", build(), 256, TOKENIZER)
    return tmp_path / "tea.index"


def test_a_version_2_file_loads_for_good():
    """Never write this file again either."""
    trie = load_index(VERSION_1.with_name("index-v2.safetensors"), 256, TOKENIZER)
    assert equal(trie, build())
    assert (trie.nodes[:, 2] < 0).any()


def test_a_version_1_file_loads_for_good():
    """Never write this file again: it stands for those that users have."""
    with version_1_indexes():
        assert equal(load_index(VERSION_1, 256, TOKENIZER), build())


@pytest.mark.parametrize(
    "documents",
    [[], [[1]], [[300, 1, 300]], [[7] * 5000, list(range(20))], [[1]] * 9, [list(range(99))] * 2],
)
def test_every_built_trie_loads_back(tmp_path, documents, monkeypatch):
    monkeypatch.setattr(trie_check, "_BLOCK_NODES", 7)
    trie = build(documents)
    save_index(tmp_path / "a", trie, 256, None)
    assert int(index_header(tmp_path / "a").metadata["tokens"]) == sum(map(len, documents))
    assert equal(load_index(tmp_path / "a", 256, None), trie)


def test_the_safetensors_library_reads_it(index):
    assert equal(Trie(**safetensors.torch.load_file(index)), build())


def test_tensors_of_any_width_and_layout_round_trip(tmp_path):
    tensors = {
        "bytes": torch.arange(3, dtype=torch.uint8),
        "transposed": torch.arange(6.0).reshape(2, 3).T,
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 2, dtype=torch.int32),
    }
    write_tensors(tmp_path / "a", "test", 1, tensors, 5, None, metadata={"key": "é"})
    header, loaded = read_tensors(tmp_path / "a", "test", 2, 5, None)
    assert (header.version, header.metadata["key"]) == (1, "é")
    for reading in (loaded, safetensors.torch.load_file(tmp_path / "a")):
        torch.testing.assert_close(reading, tensors)


def test_a_loaded_index_outlives_changes_to_its_file(index):
    trie = load_index(index, 256, TOKENIZER)
    with open(index, "r+b") as file:
        file.write(bytes(index.stat().st_size))
    assert equal(trie, build())


def test_tells_indexes_from_corpus_files(index, tmp_path):
    assert is_index_file(index)
    assert is_index_file(write(tmp_path / "cut.safetensors", b""))
    assert not is_index_file(write(tmp_path / "a.jsonl", '        {"text": "a"}'))
    assert not is_index_file(tmp_path)
    assert not is_index_file(tmp_path / "absent")


def test_every_truncation_and_flipped_bit_is_refused_by_name(index):
    data = index.read_bytes()
    for place in [*range(12), *range(12, 700, 3), *range(700, len(data), 97)]:
        with pytest.raises(dg.CorpusError, match=r"tea\.index is truncated"):
            load_index(write(index, data[:place]), 256, TOKENIZER)
        flipped = bytearray(data)
        flipped[place] ^= 1 << place % 8
        with pytest.raises(dg.CorpusError, match=r"tea\.index"):
            load_index(write(index, flipped), 256, TOKENIZER)
    with pytest.raises(dg.CorpusError, match="checksum"):
        load_index(write(index, data[:-1] + b"\xff"), 256, TOKENIZER)
    with pytest.raises(dg.CorpusError, match="damaged"):
        load_index(write(index, data + b"\n"), 256, TOKENIZER)


@pytest.mark.parametrize("value", [None, -1, 1e400, "x", [], [2**70], [-2, -3], {}])
def test_a_malformed_header_is_refused(index, value):
    data = index.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:end]).items():
        for key in entry:
            header = json.dumps({**json.loads(data[8:end]), name: {**entry, key: value}}).encode()
            write(index, len(header).to_bytes(8, "little") + header + data[end:])
            with pytest.raises(dg.CorpusError, match=r"tea\.index"):
                load_index(index, 256, TOKENIZER)


def test_other_kinds_and_newer_versions_are_refused(index):
    write_tensors(index, "index", 3, {}, 256, None)
    with pytest.raises(dg.CorpusError, match=r"version 3, newer.*upgrade"):
        load_index(index, 256, None)
    write_tensors(index, "history", 1, {}, 256, None)
    with pytest.raises(dg.CorpusError, match="not a draftgram index"):
        load_index(index, 256, None)
    safetensors.torch.save_file({"weight": torch.ones(1)}, index)
    with pytest.raises(dg.CorpusError, match="not a draftgram index"):
        load_index(index, 256, None)


def test_another_tokenizer_is_refused(index):
    other = ByteTokenizer()
    other.convert_ids_to_tokens = lambda ids: TOKENIZER.convert_ids_to_tokens(ids[::-1])
    with pytest.raises(dg.CorpusError, match=r"tea\.index was made with another tokenizer"):
        load_index(index, 256, other)
    with pytest.raises(dg.CorpusError, match="vocab_size 256, not 320"):
        load_index(index, 320, None)


def test_a_model_may_pad_its_vocabulary_but_not_lack_tokens(index):
    assert equal(load_index(index, 320, TOKENIZER), build())
    with pytest.raises(dg.CorpusError, match="not below vocab_size 100"):
        load_index(index, 100, TOKENIZER)


def test_the_fingerprint_follows_the_vocabulary_alone(tokenizer):
    fingerprint = tokenizer_fingerprint(tokenizer)
    assert fingerprint.startswith("d2a20d438d432218")
    changed = copy.deepcopy(tokenizer)
    changed.chat_template, changed.model_max_length = "other", 5
    assert tokenizer_fingerprint(changed) == fingerprint
    changed.add_tokens(["<new>"])
    assert tokenizer_fingerprint(changed) != fingerprint


def assert_safe_to_walk(trie, vocab_size):
    text, nodes, edges, successors = (array.tolist() for array in trie)
    assert text[0] == text[-1] == -1
    pending = [(0, 0)]
    for target, level in pending:
        assert level < len(reference.ORDERS)
        if target < 0:
            assert reference.ORDERS[level] < ~target < len(text)
            assert 0 <= text[~target] < vocab_size
            continue
        (edge, successor, occurrences), (edge_end, successor_end, _) = nodes[target : target + 2]
        assert 0 <= edge <= edge_end <= len(edges)
        assert 0 <= successor <= successor_end <= min(len(successors), successor + 8)
        if occurrences < 0:
            assert successor_end == successor + 1
            pending.append((occurrences, level))
            occurrences = reference.MAX_COUNT
        for word in successors[successor:successor_end]:
            assert word % 2**20 < vocab_size
            assert 0 < word % 2**32 >> 20 <= occurrences
        keys = [key % 2**32 for key, _ in edges[edge:edge_end]]
        assert keys == sorted(set(keys))
        pending += [(child, level + 1) for _, child in edges[edge:edge_end]]


def test_whatever_passes_the_check_is_safe_to_walk():
    rng = np.random.default_rng(0)
    trie = build([b"abcabcabcabcabcabcabd", b"cab"])
    refused = 0
    for _ in range(1500):
        values = trie[rng.integers(4)].numpy().reshape(-1)
        place = rng.integers(len(values))
        old = int(values[place])
        choices = [old + 1, old - 1, ~old, old ^ 256, old ^ 1 << 20, 0, -1, 2**31 - 1, -(2**31)]
        values[place] = rng.choice(choices)
        try:
            trie_check.check_trie(trie, 256)
        except trie_check.MalformedTrie:
            refused += 1
        else:
            assert_safe_to_walk(trie, 256)
        values[place] = old
    assert 500 < refused < 1500


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda trie: {"edges": trie.edges.flip(1)}, "edge"),
        (lambda trie: {"successors": trie.successors | 256}, "vocab_size"),
        (lambda trie: {"text": trie.text.long()}, "dtype"),
        (lambda trie: {"nodes": trie.nodes[:, :2]}, "shape"),
        (lambda trie: {"nodes": trie.nodes[:0]}, "root"),
        (lambda trie: {"text": trie.text[:0]}, "boundary"),
        (lambda trie: {"text": trie.text.repeat(2)[:-20]}, "boundary"),
        (lambda trie: {"text": torch.cat([trie.text, trie.text[-3:]])}, "token count"),
        (lambda trie: {"successors": trie.successors.repeat(9)}, "too long"),
        (lambda trie: {"extra": trie.text}, "header"),
    ],
)
def test_a_right_checksum_does_not_excuse_a_wrong_structure(index, change, cause):
    trie = build()
    tensors = trie._asdict() | change(trie)
    write_tensors(index, "index", 1, tensors, 256, None, metadata={"tokens": str(trie.tokens)})
    with pytest.raises(dg.CorpusError, match=f"tea.index is not a valid index.*{cause}"):
        load_index(index, 256, None)


def test_loading_reserves_tokens_and_can_be_cancelled(index):
    reserved = []
    with pytest.raises(dg.CorpusError, match="cancelled"):
        load_index(index, 256, None, reserve=reserved.append, cancelled=lambda: True)
    assert reserved == [sum(map(len, DOCUMENTS))]


def test_an_index_outside_the_root_is_refused(index):
    (root := index.with_name("root")).mkdir()
    (root / "link").symlink_to(index)
    assert equal(load_index("root/link", 256, None, root=index.parent), build())
    with pytest.raises(dg.CorpusError, match="outside the root"):
        load_index("link", 256, None, root=root)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(index, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(dg.CorpusError, match=r"tea\.index: No space"):
        save_index(index, build([b"new"]), 256, None)
    assert equal(load_index(index, 256, None), build())
    assert list(index.parent.iterdir()) == [index]


def test_a_drafter_drafts_from_the_version_1_file(device):
    drafter = dg.Drafter(256, 1, 64, device=device, tokenizer=TOKENIZER)
    assert drafter.corpora.add("kitchen", VERSION_1) == sum(map(len, DOCUMENTS))
    drafter.add_request(0, list(b"kettle is on the s"))
    tree = drafter.propose(torch.zeros(1, dtype=torch.int32, device=device))
    assert set(b"th") <= set(tree.tokens[tree.parents == 0].tolist())
    drafter.close()
