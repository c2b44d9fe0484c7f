"""Hints from vLLM's grammars cut the steps of JSON, on one rank and on two, and change no token."""

import json

import jsonschema
import pytest

from tests.engines.models import model_for_two_ranks
from tests.engines.server import at_once
from tests.engines.vllm import serving
from tests.engines.vllm.serving import EAGER, generate, serve_drafting, steps, text, tokens

_TEXT, _FLAG = {"type": "string", "maxLength": 16}, {"type": "boolean"}
ASKED = {
    "Describe the lion in JSON.": {"common_name": _TEXT, "eats_other_animals": _FLAG},
    "Describe a cheap laptop in JSON.": {"brand_name": _TEXT, "has_touch_screen": _FLAG},
    "Order a tea in JSON.": {"cup_size": {"enum": ["small", "large"]}, "with_oat_milk": _FLAG},
}


def answers_of(server):
    def ask(question):
        fields = ASKED[question]
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        asked = {"structured_outputs": {"json": schema | {"additionalProperties": False}}}
        answer = generate(server, "short", prompt=prompt, max_tokens=48, **asked)
        jsonschema.validate(json.loads(text(answer)), schema)
        return answer

    return at_once(ask, list(ASKED))


@pytest.fixture(scope="module")
def without_hints(tmp_path_factory):
    with serving.serve(tmp_path_factory.mktemp("plain")) as server:
        plain = answers_of(server)
    with serve_drafting(tmp_path_factory.mktemp("bare"), DRAFTGRAM_VLLM_HINT_NODES="0") as server:
        return plain, answers_of(server)


@pytest.mark.parametrize(
    "flags",
    [
        "--async-scheduling",
        "--tensor-parallel-size 2",
        "--structured-outputs-config.backend guidance",
    ],
    ids=["overlapped", "two ranks", "llguidance"],
)
def test_json_gains_a_tenth_more_tokens_a_step(without_hints, tmp_path, flags):
    model = model_for_two_ranks(tmp_path / "model") if "parallel" in flags else None
    plain, bare = without_hints
    if "guidance" in flags:  # Its masks differ from xgrammar's, and so may the text.
        (tmp_path / "bare").mkdir()
        with serve_drafting(
            tmp_path / "bare", f"{EAGER} {flags}", options={"hint_nodes": 0}
        ) as server:
            plain = bare = answers_of(server)
    with serve_drafting(tmp_path, f"{EAGER} {flags}", model=model) as server:
        hinted = answers_of(server)
    assert list(map(tokens, hinted)) == list(map(tokens, bare)) == list(map(tokens, plain))
    before, after = (sum(map(steps, answers)) for answers in (bare, hinted))
    print(f"{sum(len(tokens(answer)) for answer in plain)} tokens: {before} steps, then {after}")
    assert before >= 1.1 * after
