"""A device gives the CPU's results. On the CPU itself, these show that runs repeat exactly.

The samplers round `log` and `exp2` differently, so the inputs here are kept clear of near-ties.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import draftgram as dg
from draftgram.cli import prebuild
from draftgram.kernels.runtime.device import architecture
from draftgram.kernels.runtime.host import cpu_level
from perf.gpu.decode_loop import DecodeLoop
from tests.gpu.loops import GRAMMARS, grammar_loop, mixed_loop, snapshot
from tests.gpu.margins import NearTieError, decode_clear_of_ties
from tests.gpu.scenarios import SCENARIOS
from tests.kernels.sampling.tools import emitted

CPU = torch.device("cpu")
STEPS = 30
MARGIN = 1e-4
"""The samplers' weights and noise differ by some float32 roundings, about 1e-6 in all."""


@pytest.fixture(scope="module", autouse=True)
def builds_side_by_side():
    """One after another, cold builds would use up this file's share of `make gpu-check`."""
    if torch.cuda.is_available():
        with ThreadPoolExecutor() as pool:
            for_cpu = pool.submit(prebuild.for_cpu, cpu_level())
            prebuild.for_gpu(architecture(torch.device("cuda", 0)))
            for_cpu.result()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_cuda_cpp_kernels_agree_to_the_bit(device, scenario):
    assert list(scenario(device)) == list(scenario(CPU))


@pytest.mark.parametrize("make_loop", [mixed_loop, grammar_loop])
def test_whole_steps_agree(device, make_loop):
    expected, actual = make_loop(CPU), make_loop(device)
    for _ in range(STEPS):
        (tree, out), (cpu_tree, cpu_out) = actual.step(), expected.step()
        assert snapshot(tree, out) == snapshot(cpu_tree, cpu_out)
        torch.testing.assert_close(
            out.logprobs.cpu(), cpu_out.logprobs, rtol=0, atol=1e-4, equal_nan=True
        )
    assert any(source["accepted"] for source in actual.drafter.stats().values())


def allowed_by(grammar, output):
    from tests.sampler import decoding

    allowed = (
        decoding.allowed_after(grammar, output) if grammar else range(len(decoding.toy_tokenizer()))
    )
    return np.isin(np.arange(decoding.VOCAB), list(allowed))


@pytest.mark.parametrize("make_loop", [mixed_loop, grammar_loop])
def test_on_the_cpu_no_token_of_those_steps_is_near_a_tie(make_loop):
    with mock.patch.object(
        DecodeLoop, "admit", autospec=True, side_effect=DecodeLoop.admit
    ) as admit:
        loop = make_loop(CPU)
    steps = [emitted(loop.step()[1]) for _ in range(STEPS)]
    for call in admit.call_args_list:
        _, slot, prompt, params = call.args

        def model(output, prompt=prompt):
            root = SimpleNamespace(
                tokens=torch.tensor([[[*prompt, *output][-1]]], dtype=torch.int32)
            )
            return loop.forward(root)[0, 0].numpy()

        tokens = [token for step in steps for token in step[slot]]
        allowed = partial(allowed_by, GRAMMARS[slot]) if make_loop is grammar_loop else None
        assert decode_clear_of_ties(model, allowed, params, prompt, len(tokens), MARGIN) == tokens


@pytest.mark.parametrize(
    ("weights", "options", "margin"),
    [
        ([1, 1.00001], {"temperature": 0}, MARGIN),
        ([1, 1], {}, 0.1),
        ([2, 1], {"min_p": 0.5}, MARGIN),
        ([3, 1], {"top_p": 0.75}, MARGIN),
    ],
)
def test_on_the_cpu_a_near_tie_is_found(weights, options, margin):
    params = dg.SamplingParams(seed=0, **options)
    with pytest.raises(NearTieError):
        decode_clear_of_ties(lambda output: np.log(weights), None, params, [], 100, margin)


@pytest.mark.cuda
def test_the_last_gpu_serves_on_a_stream_of_the_callers():
    """With several GPUs, it is not the current device."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    expected = mixed_loop(CPU)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        actual = mixed_loop(device)
        for _ in range(5):
            assert snapshot(*actual.step()) == snapshot(*expected.step())
