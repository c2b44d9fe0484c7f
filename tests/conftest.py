"""Fixtures for the whole suite."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        if os.environ.get("DRAFTGRAM_REQUIRE_CUDA") == "1":
            pytest.fail("DRAFTGRAM_REQUIRE_CUDA is set, but there is no CUDA device")
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)
