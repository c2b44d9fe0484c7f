"""A family's grammar takes the calls that its chat templates write. trl ships the real ones."""

import functools
import importlib.util
import random
import re
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.sampler.grammar import arguments as a
from tests.sampler.grammar.notations import as_json
from tests.sampler.grammar.tools import allows, compiled

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# The first pattern that matches a template's name gives its family. DeepSeek's remaining templates
# forget to close a list of one call.
FAMILIES = {
    "qwen3_coder.*": "qwen_3_coder",
    r"qwen3_[568].*|nemotron_3.*": "qwen_3_5",
    r"qwen3.*|qwen2_5(_base|_v2)?": "qwen_3",
    "glm.*|laguna.*": "glm_4_7",
    "gemma4.*|diffusion_gemma": "gemma_4",
    "gptoss": "harmony",
    "llama3_[12]": "llama",
    "deepseekv4_1.*": "deepseek_v4_1",
    "deepseekv3_v[56]": "deepseek_v3_1",
    "deepseekv3(_v[24])?": "deepseek_r1",
}
TEMPLATES = [
    (path.stem, family)
    for path in sorted(FOLDER.glob("*.jinja"))
    if (family := next((f for name, f in FAMILIES.items() if re.fullmatch(name, path.stem)), None))
    and "training" not in path.stem
]
# What follows a turn's own text: stop tokens, and what a template puts after them.
STOPS = (
    r"(<\|im_end\|>|<\|eot_id\|>|<\|tool_response>|<turn\|>|<.end.of.sentence.>|</assistant>)\s*$"
)
RNG = random.Random(0)
SCHEMAS = [{"type": "object", "properties": {}, "required": []}]
SCHEMAS += [
    {"type": "object", "properties": {"on": {"type": ["boolean", "null"]}}, "required": ["on"]}
]
SCHEMAS += [a.an_object_schema(RNG) for _ in range(8)]


@functools.cache
def grammar(family, reasoning, choice="auto", parallel=True):
    fields = {"reasoning": reasoning, "tool_choice": choice, "parallel_tool_calls": parallel}
    return compiled(a.request(family, SCHEMAS, **fields))


def output(name, family, calls, **message):
    """What a model writes after the template's prompt, and whether that ends its reasoning."""

    def render(messages, **options):
        template = (FOLDER / f"{name}.jinja").read_text()
        options |= {"bos_token": "", "chat_template": template}
        return render_jinja_template([messages], **options)[0][0].rpartition("Go.")[2]

    as_sent = as_json if family in ("deepseek_r1", "deepseek_v3_1") else dict
    message["tool_calls"] = [
        {
            "id": "0",
            "type": "function",
            "function": {"name": f"f{tool}", "arguments": as_sent(each)},
        }
        for tool, each in calls
    ]
    question = [{"role": "user", "content": "Go."}]
    prompt = render(question, add_generation_prompt=True)
    turn = render([*question, {"role": "assistant", **message}])
    # A prompt may open or close the reasoning otherwise than a finished turn does.
    header = re.sub(r"(<think>|</think>|<\|channel>thought\n).*", "", prompt, flags=re.DOTALL)
    text = turn.removeprefix(prompt if turn.startswith(prompt) else header)
    if not turn.startswith(prompt) and "<think>" in prompt and "</think>" not in prompt:
        text = text.removeprefix("<think>")
    return re.sub(STOPS, "", text), "</think>" in text or "<channel|>" in text or "analysis" in text


def test_each_pattern_finds_templates():
    assert {family for _, family in TEMPLATES} == set(FAMILIES.values())


@pytest.mark.parametrize(("name", "family"), TEMPLATES)
def test_a_templates_calls_are_allowed(name, family):
    rng = random.Random(name)
    thought = {"reasoning_content": "Hm.", "reasoning": "Hm.", "thinking": "Hm."}
    for tool, schema in enumerate(SCHEMAS):
        arguments = a.a_valid_value(rng, schema)
        if name == "qwen3_coder_v2" and any(isinstance(x, list | dict) for x in arguments.values()):
            continue  # It writes Python's repr, where the family's other templates have JSON.
        calls = [(tool, arguments), (1, {"on": rng.choice([True, False, None])})]
        calls = calls[: 1 if family in ("harmony", "llama") else 2]
        for message in ({"content": ""}, {"content": "", **thought}):
            text, reasons = output(name, family, calls, **message)
            assert f"f{tool}" in text and allows(grammar(family, reasons), text), text
            assert allows(grammar(family, reasons, "required"), text), text
            text, reasons = output(name, family, calls[:1], **message)
            assert allows(grammar(family, reasons, "required", False), text), text
        text, reasons = output(name, family, calls, content="I will look.")
        assert allows(grammar(family, reasons), text), text


HARMONY_CALL = (
    '<|channel|>commentary to=functions.f1 <|constrain|>json<|message|>{"on":true}<|call|>'
)
PREAMBLE = "<|channel|>commentary<|message|>I will look.<|end|>"
LLAMA_CALL = '{"name": "f1", "parameters": {"on": true}}'


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_what_models_write_beyond_their_templates(choice, parallel):
    harmony, llama = (grammar(family, False, choice, parallel) for family in ("harmony", "llama"))
    assert allows(harmony, HARMONY_CALL)
    assert allows(harmony, HARMONY_CALL.replace("<|constrain|>", ""))
    assert allows(harmony, f"{PREAMBLE}<|start|>assistant{HARMONY_CALL}")
    assert allows(harmony, PREAMBLE) == (choice == "auto")
    assert allows(llama, f"<|python_tag|>{LLAMA_CALL}")
    assert not allows(llama, "<|python_tag|>" + LLAMA_CALL.replace("true", "1"))


@pytest.mark.parametrize("name", ["qwen3_5_think", "nemotron_3_nano"])
@pytest.mark.parametrize("value", [True, False, None])
def test_pythons_words_stand_for_whole_arguments(name, value):
    text, reasons = output(name, "qwen_3_5", [(1, {"on": value})], content="")
    assert f"\n{value}\n" in text and allows(grammar("qwen_3_5", reasons), text)


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_reasoning_is_opened_by_the_prompt_or_by_the_model(opening):
    assert allows(grammar("qwen_3", True), f"{opening}\nHm.\n</think>\n\nHi")
    assert not allows(grammar("qwen_3", True), f"{opening}Hm.<think></think>\n\nHi")
