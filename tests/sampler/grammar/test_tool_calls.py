"""OpenAI's tools, tool_choice and parallel_tool_calls, for each family that xgrammar knows."""

import pydantic
import pytest
import torch
import xgrammar
from xgrammar.builtin_structural_tag import _structural_tag_registry as families
from xgrammar.openai_tool_call_schema import FunctionToolParam

import draftgram as dg
from tests.sampler.grammar.notations import call
from tests.sampler.grammar.tools import BYTES, allows, compiled
from tests.sampler.grammar.vocabularies import byte_level

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SET = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


def function(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def request(family="qwen_3", **fields):
    tools = [function("weather", CITY, strict=True), function("time")]
    return {"type": "tools", "family": family, "tools": tools, **fields}


def allowed_tools(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [function("time")]}}


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({}, ["Hi", f"So: {WEATHER}\n{TIME}"], [WEATHER.replace("city", "town"), "a</think>"]),
        ({}, [TIME], [TIME.replace("{}", '{"a": 1}'), TIME.replace("time", "date")]),
        ({"tool_choice": "required"}, [TIME, f"{WEATHER}\n{TIME}"], ["Hi", ""]),
        ({"tool_choice": function("time")}, [TIME], [WEATHER, "Hi"]),
        ({"tool_choice": {"type": "function", "name": "time"}}, [TIME], [WEATHER]),
        ({"tool_choice": allowed_tools("auto")}, [TIME, "Hi"], [WEATHER]),
        ({"tool_choice": allowed_tools("required")}, [TIME], [WEATHER, "Hi"]),
        ({"tool_choice": "none"}, ["Hi"], [TIME]),
        ({"parallel_tool_calls": False}, [TIME, "Hi"], [f"{TIME}\n{TIME}"]),
        ({"reasoning": True}, [f"Hm</think>\n\n{TIME}"], [TIME]),
        ({"reasoning": "auto"}, [f"<think>Hm</think>\n\n{TIME}", TIME], [f"<think>{TIME}"]),
    ],
)
def test_the_three_fields_choose_the_calls(fields, good, bad):
    grammar = compiled(request(**fields))
    assert grammar.unenforced == ()
    assert [text for text in good + bad if allows(grammar, text)] == good


@pytest.mark.parametrize("family", families)
def test_each_family_takes_the_calls_that_xgrammar_describes(family):
    tools = [function("f0", CITY), function("f01")]
    text = call(family, {"city": "Oslo"})
    closed = [function("f0", CITY | {"additionalProperties": False})]
    tag = xgrammar.get_model_structural_tag(family, closed, "required", reasoning=False)
    matcher = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(BYTES).compile_structural_tag(tag))
    assert matcher.accept_string(text) and matcher.is_completed()
    for choice in ("auto", "required", function("f0")):
        grammar = compiled(request(family, tools=tools, tool_choice=choice), layout="spaced")
        assert grammar.unenforced == () and allows(grammar, text)
        assert not allows(grammar, text.replace("f0", "f01"))
        assert not allows(grammar, text.replace("f0", "f1"))


@pytest.mark.parametrize("family", families)
def test_each_family_may_reason_before_its_call(family):
    ends = {"gemma_4": "<channel|>", "cohere": "<|END_THINKING|>", "minimax_m3": "</mm:think>"}
    ends |= {"harmony": "<|end|><|start|>assistant", "llama": ""}
    ends |= {"kimi_k3": "<|close|>think<|sep|><|open|>response<|sep|>"}
    ends |= dict.fromkeys(("qwen_3", "qwen_3_5", "qwen_3_coder", "exaone"), "</think>\n\n")
    openings = {"gemma_4": "<|channel>thought\n", "harmony": "<|channel|>analysis<|message|>"}
    opening = (openings | {"mimo": "<think>"}).get(family, "")
    text = call(family, {"city": "Oslo"}).replace("\n</think>\n\n", "")
    grammar = compiled(request(family, tools=[function("f0", CITY)], reasoning=True))
    assert allows(grammar, f"{opening}Hm.{ends.get(family, '</think>')}{text}")


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "weather", "inputSchema": CITY, "annotations": {}, "future": 1},
        {"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}},
        {"type": "custom", "name": "weather", "input_schema": CITY},
        {"name": "weather", "parametersJsonSchema": CITY},
        {"type": "function", "function": {"name": "weather", "inputSchema": CITY}},
        {"name": "weather", "inputSchema": {"json": CITY}},
        function("weather") | {"parameters": CITY},
        function("weather", CITY, input_schema=SET) | {"parameters": SET},
        function("weather", {}, inputSchema=CITY),
    ],
)
def test_the_schema_is_read_under_each_of_its_names(tool):
    grammar = compiled(request(tools=[tool], strict=True))
    assert allows(grammar, WEATHER) and not allows(grammar, TIME.replace("time", "weather"))


def test_a_tool_without_arguments_may_have_fields_that_cannot_be_a_schema():
    tool = function("time", version=2, required=[], tags=["clock"], metadata={"owner": "me"})
    assert allows(compiled(request(tools=[tool], strict=True)), TIME)


def test_a_tool_that_takes_no_object_does_not_stop_the_others():
    tools = [function("f0", CITY), function("f1", {"type": "string"})]
    assert allows(compiled(request("glm_4_7", tools=tools)), call("glm_4_7", {"city": "Oslo"}))


def test_a_pointer_names_the_field_that_was_sent():
    grammar = compiled(request(tools=[{"name": "set", "inputSchema": SET}]))
    assert grammar.unenforced == ("/tools/0/inputSchema/properties/a/uniqueItems",)


def test_tools_may_be_parsed_objects_flat_or_pydantic_models():
    class Place(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=4)

    flat = {"type": "function", "name": "weather", "parameters": Place}
    for tool in (flat, FunctionToolParam(**function("weather", Place.model_json_schema()))):
        grammar = compiled(request(tools=[tool]))
        assert allows(grammar, WEATHER) and not allows(grammar, WEATHER.replace("Oslo", "Paris"))


def test_a_strict_tool_is_refused_for_its_own_keywords_only():
    pointer = "/tools/1/function/parameters/properties/a/uniqueItems"
    tools = [function("weather", CITY, strict=True), function("set", SET, strict=False)]
    assert compiled(request(tools=tools)).unenforced == (pointer,)
    with pytest.raises(dg.GrammarError, match=f"strict.*{pointer}"):
        compiled(request(tools=[tools[0], function("set", SET, strict=True)]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"family": None}, "family must be"),
        ({"family": "qwen3"}, "family.*qwen_3"),
        ({"tools": {}}, "tools must be a list"),
        ({"tools": ["f"]}, r"tools\[0\] must be"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type must be"),
        ({"tools": [{"name": "a", "args_schema": CITY}]}, r"tools\[0\].args_schema is not a field"),
        ({"tools": [function("a") | {"schema": CITY}]}, r"tools\[0\].schema is not a field"),
        ({"tools": [function("a", args=["city"])]}, r"tools\[0\].function.args is not a field"),
        ({"tools": [function("a", schema='{"type": "object"}')]}, "schema is not a field"),
        ({"tools": [{"type": "custom", "name": "a"}]}, r"tools\[0\].type must be"),
        ({"tools": [function('a"')]}, r"tools\[0\].function.name must be"),
        ({"tools": [function("a"), function("a")]}, r"tools\[1\].function.name is 'a'"),
        ({"tools": [function("a", [])]}, r"tools\[0\].function.parameters must be"),
        ({"tools": [function("a", strict=1)]}, r"tools\[0\].function.strict must be"),
        ({"tools": [function("a", {"required": 1})]}, "/tools/0/function/parameters/required"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice is 'required'"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": function("date")}, "tool_choice names 'date'"),
        ({"tool_choice": allowed_tools("any")}, "tool_choice.allowed_tools must be"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls must be"),
        ({"reasoning": [1]}, "reasoning must be"),
        ({"toolChoice": "none"}, "toolChoice is not a field"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    with pytest.raises(dg.GrammarError, match=message):
        compiled(request(**fields))


def test_a_call_ends_on_the_stop_token_that_its_tag_names():
    tokenizer = byte_level()
    tokenizer.add_tokens(["<|channel|>", "<|constrain|>", "<|message|>"], special_tokens=True)
    text = (
        '<|channel|>commentary to=functions.weather<|constrain|>json<|message|>{"city":""}<|call|>'
    )
    wanted = tokenizer.encode(text, add_special_tokens=False)
    stop = wanted[-1]
    with dg.Sampler(len(tokenizer), 1, 1, tokenizer, "cpu") as sampler:
        grammar = sampler.grammars.compile(request("harmony", tool_choice=function("weather")))
        params = dg.SamplingParams(temperature=0, grammar=grammar, stop_token_ids=[stop])
        sampler.add_request(0, [0], params)
        for token in wanted:
            logits = torch.zeros(1, len(tokenizer))
            logits[0, token], logits[0, stop] = 1, 2
            out = sampler.sample(torch.tensor([0]), logits)
            assert out.tokens[0, 0] == token
    assert out.status[0] == dg.Status.STOPPED and stop in grammar.control_tokens


@pytest.mark.parametrize("length", [{"minLength": 1}, {"maxLength": 500}])
def test_a_raw_argument_with_a_length_ends_at_its_closing_tag(length):
    arguments = {"a": {"type": "string", **length}, "n": {"type": "integer"}}
    parameters = {"type": "object", "properties": arguments, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    grammar = compiled({"type": "tools", "family": "qwen_3_coder", "tools": tools})
    text = (
        "<tool_call>\n<function=f>\n<parameter=a>x</parameter>\n"
        "<parameter=n>{}</parameter>\n</function>\n</tool_call>"
    )
    assert allows(grammar, text.format(7)) and not allows(grammar, text.format("seven"))
    assert grammar.unenforced == ()


def test_a_tag_with_a_nul_is_refused_and_not_cut_short():
    spec = {"type": "structural_tag", "format": {"type": "const_string", "value": "a\0b"}}
    with pytest.raises(dg.GrammarError, match="/format/value"):
        compiled(spec)
