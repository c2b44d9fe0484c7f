"""An error in SGLang's scheduler ends the server, so the sampler takes all that SGLang lets in."""

from types import SimpleNamespace

import pytest
import torch

from draftgram.integrations.sglang.verifier import Verifier, unpack
from tests.integrations.serving.tools import make_drafting

VOCAB = 64
DEFAULTS = {"temperature": 1.0, "top_k": 1 << 30, "top_p": 1.0, "min_p": 0.0, "sampling_seed": None}


@pytest.mark.parametrize(
    "given",
    [
        {"temperature": 1e35},
        {"top_k": 40.0},
        {"top_k": 40.0, "top_p": 0.9},
        {"temperature": True, "top_p": True, "min_p": False, "sampling_seed": True},
    ],
    ids=str,
)
def test_loosely_typed_and_extreme_parameters_are_sampled(given):
    asked = SimpleNamespace(**DEFAULTS | given)
    info = SimpleNamespace(
        facts=SimpleNamespace(need_top_k=True, need_top_p=True),
        temperatures=torch.tensor([asked.temperature], dtype=torch.float32),
        top_ks=torch.tensor([int(asked.top_k)]),
        top_ps=torch.tensor([asked.top_p], dtype=torch.float32),
    )
    slots = torch.tensor([0])
    reqs = [SimpleNamespace(sampling_params=asked)]
    batch = SimpleNamespace(reqs=reqs, req_pool_indices=slots, sampling_info=info)
    logits = torch.full((2, VOCAB), -torch.inf)
    logits[:, 7] = 0
    drafting = make_drafting("cpu", VOCAB, 1, 2, sampler=True)
    drafting.drafter.add_request(0, [1])
    tree, verifier = drafting.drafter.propose(slots), Verifier(drafting, end_token=2)
    verifier.admit(0, asked, 1)
    assert unpack(verifier.accept(batch, tree, logits), tree)["tokens"][0] == 7
