"""The history's bound, and clearing, saving and loading it."""

from pathlib import Path

import numpy as np
import pytest
import torch

import draftgram as dg
from draftgram.corpus.tensor_file import write_tensors
from tests.drafter.tools import (
    VOCAB,
    best_path,
    commit,
    drafted,
    respond,
    small_drafter,
    unique_text,
)

TEXT, OTHER = np.reshape(unique_text(120), (2, 60)).tolist()


def continues(drafter, text, **options):
    drafter.add_request(0, text[:20], **options)
    return best_path(drafter, 0)[:4] == text[20:24]


def test_a_full_history_forgets_the_old_and_learns_the_new(device):
    drafter = small_drafter(device, history_bytes=1 << 15)
    memory = drafter.memory_bytes
    for _ in range(3):
        respond(drafter, TEXT)
    rng = np.random.default_rng(0)
    for _ in range(40):
        respond(drafter, rng.choice(unique_text(VOCAB)[120:], 400).tolist())
    respond(drafter, OTHER)
    assert continues(drafter, OTHER) and not continues(drafter, TEXT)
    assert drafter.memory_bytes == memory and drafter.history.nbytes <= 1 << 15


def test_clearing_the_history_keeps_the_corpora(device, tmp_path):
    drafter = small_drafter(device)
    drafter.corpora.add("docs", [OTHER])
    respond(drafter, TEXT)
    drafter.history.clear()
    assert continues(drafter, OTHER) and not continues(drafter, TEXT)
    assert not drafted(drafter, 0) & set(TEXT[20:])
    assert drafter.history.save(tmp_path / "empty") == drafter.history.load(tmp_path / "empty") == 0


def interleave(drafter):
    drafter.add_request(1, [0])
    drafter.add_request(2, [0], namespace="tenant")
    drafter.add_request(3, [0], history=False)
    for start in range(0, 60, 3):
        commit(drafter, {2: OTHER[start : start + 3], 3: [1], 1: TEXT[start : start + 3]})


def assert_warm(drafter):
    assert continues(drafter, TEXT) and continues(drafter, OTHER, namespace="tenant")
    assert not continues(drafter, OTHER) and not continues(drafter, TEXT, namespace="tenant")


def test_a_saved_history_warms_a_drafter_of_any_size(device, tmp_path):
    drafter = small_drafter(device)
    interleave(drafter)
    for size in (1 << 15, 1 << 22):
        assert drafter.history.save(tmp_path / "history") == 120
        drafter = small_drafter(device, history_bytes=size)
        assert drafter.history.load(tmp_path / "history") == 120
        assert_warm(drafter)


def test_a_full_history_saves_its_latest_tokens(device, tmp_path):
    drafter, restarted = small_drafter(device, history_bytes=1 << 15), small_drafter(device)
    respond(drafter, [1, 2] * 190)
    interleave(drafter)
    assert drafter.history.save(tmp_path / "history") == (1 << 15) // 80
    restarted.history.load(tmp_path / "history")
    assert_warm(restarted)


def test_a_version_1_file_still_loads(device):
    drafter = small_drafter(device)
    assert drafter.history.load(Path(__file__).with_name("history-v1.safetensors")) == 80
    assert continues(drafter, list(range(100, 140)))
    assert continues(drafter, list(range(200, 240)), namespace="tenant")
    assert not continues(drafter, list(range(200, 240)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": torch.tensor([1, VOCAB], dtype=torch.int32)}, "outside the vocabulary"),
        ({"tokens": torch.tensor([1, 2])}, "lacks the arrays"),
        ({"offsets": torch.tensor([0, 1, 3])}, "do not cover"),
        ({"offsets": torch.tensor([0, 9, 2])}, "out of order"),
        ({"offsets": torch.tensor([], dtype=torch.int64)}, "do not cover"),
    ],
)
def test_a_file_that_would_misdirect_a_kernel_is_refused(device, tmp_path, change, cause):
    tensors = {
        "tokens": torch.tensor([1, 2], dtype=torch.int32),
        "offsets": torch.tensor([0, 1, 2]),
        "namespaces": torch.tensor([1, 1]),
    }
    write_tensors(tmp_path / "bad", "history", 1, tensors | change, VOCAB, None)
    with pytest.raises(dg.CorpusError, match=f"bad is damaged.*{cause}"):
        small_drafter(device).history.load(tmp_path / "bad")


def test_a_truncated_or_foreign_file_is_refused(device, tmp_path):
    drafter, path = small_drafter(device), tmp_path / "history"
    interleave(drafter)
    drafter.history.save(path)
    with pytest.raises(dg.CorpusError, match="vocab_size"):
        dg.Drafter(VOCAB + 1, 1, 8, device=device).history.load(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(dg.CorpusError, match="truncated"):
        drafter.history.load(path)
