"""SmolLM2 edits code through the device builds of the kernels, as plain decoding would.

Without a GPU, the CUDA C++ runs on the emulator and the Triton kernels in their interpreter.
"""

import contextlib

import pytest
import torch

import draftgram as dg
from tests.conftest import MODEL
from tests.gpu.margins import decode_clear_of_ties

pytestmark = pytest.mark.model

TOKENS = 24
MARGIN = 1e-2
"""In float32, a logit moves by about 1e-4 with the device and the shape of the batch."""
GREEDY = dg.SamplingParams(temperature=0, max_tokens=TOKENS)
SEEDED = dg.SamplingParams(temperature=1.3, top_p=0.95, seed=5, max_tokens=TOKENS)
PROMPT = """<|im_start|>user
Rename `values` to `numbers`:
```python
def spread(values):
    if len(values) < 2:
        raise ValueError("too few")
    return max(values) - min(values)
```<|im_end|>
<|im_start|>assistant
```python
def spread(numbers):"""


@contextlib.contextmanager
def device_builds():
    """Yields a function that names the emulated and the interpreted kernels that have run."""
    from triton.runtime.interpreter import GridExecutor

    from tests.emulator import emulate
    from tests.kernels.sampling.tools import device_build

    interpreted, run = set(), GridExecutor.__call__

    def noting(executor, *args, **options):
        interpreted.add(executor.fn.__name__)
        return run(executor, *args, **options)

    with emulate("address") as emulator, device_build(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(GridExecutor, "__call__", noting)
        yield lambda: ({launch.kernel for launch in emulator.launches}, interpreted)


@pytest.fixture(scope="module")
def model(device):
    from transformers import AutoModelForCausalLM

    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off beside a GPU")
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)


@torch.inference_mode()
def plain_decoding(model, prompt, params):
    """One token a pass, with the reference's sampler."""

    def logits_after(output):
        ids = torch.tensor([prompt + output], device=model.device)
        return model(ids, logits_to_keep=1).logits[0, -1].cpu().numpy()

    return decode_clear_of_ties(logits_after, None, params, prompt, TOKENS, MARGIN)


@pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_a_code_edit_equals_plain_decoding_in_fewer_steps(device, model, tokenizer, params):
    from draftgram.integrations.transformers import Generator
    from tests.integrations.transformers.models import FREE_DRAFTS, plain_output

    prompt = tokenizer.encode(PROMPT)
    expected = plain_decoding(model, prompt, params)
    assert "len(numbers)" in tokenizer.decode(expected)
    # The seed is one that leaves the greedy path, so a sampler that ignored it would fail.
    assert (expected == plain_output(model, prompt, TOKENS)) == (params is GREEDY)

    sizes = {"max_batch": 1, "max_context": 128, "max_nodes": 6, "history_bytes": 1 << 16}
    with (
        device_builds() if device.type == "cpu" else contextlib.nullcontext() as launched,
        Generator(model, tokenizer, cost=FREE_DRAFTS, **sizes) as generator,
    ):
        steps = list(generator.stream([prompt], params))
        if launched:
            emulated, interpreted = launched()
            assert {"propose", "commit"} <= emulated
            assert "pick_tokens" in interpreted
    assert [token for step in steps for token in step.tokens] == expected
    assert len(steps) <= len(expected) / 2
