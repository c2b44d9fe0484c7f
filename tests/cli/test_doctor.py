"""`draftgram doctor`, healthy and not."""

import re

import pytest
import torch

import draftgram as dg
from draftgram.cli import self_check
from draftgram.cli.main import main
from draftgram.kernels.runtime.cache import cache_dir


def test_it_shows_versions_back_ends_and_the_cache(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert re.search(rf"draftgram +{dg.__version__}\n", report)
    assert re.search(r"cpu +ok: .*\n +cpu grammar +ok: ", report)
    assert re.search(r"cuda:0 +ok: " if torch.cuda.is_available() else "cuda .* install", report)
    assert str(cache_dir()) in report


def test_wrong_tokens_fail_the_check_and_the_report_goes_on(monkeypatch, capsys):
    verify = dg.Sampler.verify
    monkeypatch.setattr(dg.Sampler, "verify", lambda s, slots, tree, x: verify(s, slots, tree, -x))
    monkeypatch.setattr(self_check, "_tokenizer", lambda: __import__("xgrammar_is_absent"))
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert re.search(r"cpu +FAILED: output differs from plain decoding", report)
    assert re.search(r"cpu grammar +FAILED: No module named", report)
    assert "Build cache" in report


def test_a_back_end_is_compared_with_the_cpu(device, monkeypatch):
    assert self_check.check_against_cpu(device).endswith("as on the CPU")
    shifts, positions = iter([0, 1]), dg.DraftTree.positions
    monkeypatch.setattr(dg.DraftTree, "positions", lambda *args: positions(*args) + next(shifts))
    with pytest.raises(dg.BackendError, match="layouts or bitmasks differ"):
        self_check.check_against_cpu(device)
