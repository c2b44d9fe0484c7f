"""The kernels' benchmarks time what they claim, and keep what they have timed."""

import json
import sys

import pytest
import torch

import draftgram as dg
from perf.benchmarks import sampling
from perf.benchmarks.cases import Case, measure, run_cases
from perf.gpu.cold_timer import ColdTimer
from perf.peers import installed, vllm_verifier


def fail():
    raise RuntimeError("no\ncompiler")


@pytest.fixture(autouse=True)
def small_vocabulary(monkeypatch):
    monkeypatch.setattr(sampling, "VOCAB", 989)


def test_every_timed_verify_gains_the_tokens_that_it_claims(device):
    timer = ColdTimer(device)
    case = sampling.sampling_case(device, 4, "top-k+top-p", "flat", torch.float32, accepted=2)

    def gain(case):
        return measure(case.without_peers(), timer, 5)["times"]["draftgram"]["tokens_per_step"]

    assert gain(case) == 3
    assert gain(case._replace(setup=lambda: None)) < 1.5


def test_a_time_is_that_of_one_call(monkeypatch):
    monkeypatch.setattr(ColdTimer, "seconds", lambda timer, replay: replay() or 8e-6)
    case = Case({}, {"draftgram": lambda: None}, calls=4)
    assert measure(case, ColdTimer(torch.device("cpu")), 3)["times"]["draftgram"]["mean_us"] == 2


def test_a_peer_that_fails_is_skipped_and_our_own_failure_keeps_the_earlier_cases(tmp_path):
    def cases(device, quick):
        case = Case({"kernel": "first"}, {"draftgram": list, "broken": fail, "sound": list})
        yield from (case.without_peers(), case, Case({"kernel": "second"}, {"draftgram": fail}))

    with pytest.raises(RuntimeError):
        run_cases(cases, "", ["--device", "cpu", "--quick", "--out", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    (case,) = results["cases"]
    assert list(case["times"]) == ["draftgram", "sound"]
    assert case["skipped"] == {"broken": "RuntimeError: no compiler"}
    assert set(results["timer"]["floor"]) == {"empty_graph", "one_kernel"}


def test_a_stand_in_gives_way_again_to_a_module_that_was_imported(tmp_path, monkeypatch):
    (tmp_path / "alone.py").write_text("import json")
    monkeypatch.setattr(installed, "PEERS", tmp_path)
    assert installed.import_alone("", "alone", {"json": sys}).json is sys
    assert sys.modules["json"] is json


def loop_over_tensors(module, monkeypatch):
    """The interpreter's loop variables are Python's integers, which vLLM's filter cannot cast."""
    tl = module.tl

    class Language:
        def __getattr__(self, name):
            return getattr(tl, name)

        def range(self, *bounds):
            return (tl.full([], index, tl.int32) for index in range(*bounds))

    monkeypatch.setattr(module, "tl", Language())
    # The interpreter looks for the language among a kernel's globals.
    monkeypatch.setattr(module, "language", tl, raising=False)


@pytest.mark.skipif(not installed.is_installed("vllm"), reason="needs vLLM from `make bench-peers`")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_k": 9, "top_p": 1e-3}])
def test_vllm_accepts_the_true_drafts_of_every_chunk(options, monkeypatch):
    """Each of the options leaves one token, so chance plays no part."""
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off beside a GPU")
    loop_over_tensors(vllm_verifier._filters(), monkeypatch)
    logits = torch.randn(3, 4, 989, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(vllm_verifier, "CHUNK_BYTES", logits[:2].nbytes)
    truth, before = logits.argmax(-1).int(), logits.clone()
    tokens = truth.roll(1, dims=1)
    tokens[0, 2] += 1
    tokens[2, 1] += 1
    out = vllm_verifier.VllmVerifier(tokens, logits, dg.SamplingParams(**options))()
    assert out.counts.tolist() == [2, 4, 1]
    for row, count in enumerate(out.counts):
        assert out.tokens[row, :count].tolist() == truth[row, :count].tolist()
    assert torch.equal(logits, before)
