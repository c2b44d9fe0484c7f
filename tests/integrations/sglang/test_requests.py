"""What SGLang's requests carry reaches the serving core."""

from types import SimpleNamespace

import pytest
import torch

from draftgram.integrations.sglang.requests import add_request
from tests.integrations.serving.tools import make_drafting

TEXT = list(range(100, 140))


def request(prompt, salt=None, adapter=None, **fields):
    return SimpleNamespace(
        origin_input_ids=prompt,
        output_ids=[],
        _user_cache_salt=salt,
        extra_key=adapter,
        sampling_params=SimpleNamespace(custom_params=fields or None),
    )


def continues_text(drafting, *tenant, **fields):
    add_request(drafting, 1, request([1, *TEXT[:10]], *tenant, **fields))
    return drafting.drafter.propose(torch.tensor([1])).tokens[0, 1:].tolist() == TEXT[10:14]


@pytest.mark.parametrize(
    ("reader", "is_shared"), [(("a", "x"), True), (("b", "x"), False), (("a", "y"), False)]
)
def test_history_is_shared_only_under_one_salt_and_adapter(reader, is_shared):
    drafting, slots = make_drafting("cpu", 211, 2, 5), torch.tensor([0])
    add_request(drafting, 0, request([3], "a", "x"))
    for token in TEXT:
        drafting.commit(slots, torch.tensor([[token]]), torch.tensor([1]))
    assert continues_text(drafting, *reader) == is_shared


def test_a_request_names_its_corpora_in_its_custom_parameters():
    drafting = make_drafting("cpu", 211, 2, 5, history=False)
    drafting.drafter.corpora.add("text", [TEXT])
    assert continues_text(drafting, draftgram_corpora=["text"])
    assert not continues_text(drafting, draftgram_corpora=["other"])
