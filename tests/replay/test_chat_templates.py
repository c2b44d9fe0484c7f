"""Chats are replayed as the model wrote them, for each real template that trl ships."""

import copy
import json
import random

import numpy as np
import pytest

from draftgram.corpus.readers.exchange import Exchange
from draftgram.corpus.readers.messages import Message, ToolCall
from draftgram.corpus.readers.responses import Response
from draftgram.corpus.readers.shapes import Fields, read_record
from draftgram.replay import chat_prompts, spool
from draftgram.replay.chat_response import NO_REASONING
from draftgram.replay.chat_template import ChatTemplate, Turn
from draftgram.replay.encoding import Encoder
from draftgram.replay.trace import Conversation
from tests.sampler.grammar.test_templates import FOLDER

SOURCES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
TOOLS = [{"type": "function", "function": {"name": "depth"}}]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def user(text):
    return Message("user", [text])


def answer(text="", *lakes, reasoning=""):
    calls = [ToolCall("depth", json.dumps({"lake": lake}), lake) for lake in lakes]
    return Message("assistant", [text] if text else [], reasoning, calls)


def cut_call(arguments):
    return Message("assistant", calls=[ToolCall("depth", arguments)])


def result(lake):
    return Message("tool", [f"{lake} is deep."], call_id=lake)


PLAIN = [user("Hello."), answer("Good day."), user("Lakes?"), answer("Gladly.")]
AGENT = [
    Message("system", ["Be brief."]),
    user("Compare two lakes."),
    answer("I will look.", "Ohrid", "Bled", reasoning="Both are needed."),
    result("Ohrid"),
    result("Bled"),
    answer("", "Garda", reasoning="One more."),
    result("Garda"),
    user("Hurry."),
    answer("Garda wins.", reasoning="That is all."),
    Message("system", ["Use metres."]),
    user("And Como?"),
    answer("", "Como"),
    result("Como"),
    answer("Deeper still."),
]


@pytest.fixture(scope="module")
def with_template(tokenizer):
    own = copy.deepcopy(tokenizer)
    own.add_special_tokens({"eos_token": "<eos>"})
    own.add_tokens(["<|user|>", "<|observation|>"], special_tokens=True)

    def make(name):
        own.chat_template = SOURCES.get(name, name) if isinstance(name, str) else name
        return own

    return make


def turns_of(chat, tools=(), is_cut_off=False, **options):
    places = [place for place, message in enumerate(chat) if message.role == "assistant"]
    return [Turn(place, list(tools), options, is_cut_off, "") for place in places]


def encoded(tokenizer, chat, tools=()):
    encoder = Encoder(tokenizer, pytest.fail)
    return list(encoder.chat_requests([Exchange(chat, tools=list(tools))])), encoder


def long_chat(rounds, seed=0):
    rng, chat = random.Random(seed), [Message("system", ["Be brief."])]
    for number in range(rounds):
        chat.append(user(f"Question {number}?"))
        for step in range(rng.choice([0, 0, 1, 3])):
            lakes = [f"L{number}.{step}.{n}" for n in range(rng.choice([1, 1, 2]))]
            thought = rng.choice(["", f"Step {step}."])
            chat += [answer(rng.choice(["", "Wait."]), *lakes, reasoning=thought)]
            chat += map(result, lakes)
        chat.append(answer(f"Answer {number}.", reasoning=rng.choice(["", "Done."])))
    return chat


@pytest.mark.parametrize("name", SOURCES)
def test_every_turn_is_played_whole_and_in_the_templates_own_tags(with_template, name):
    template = ChatTemplate(with_template(name))
    for chat, tools in ((PLAIN, ()), (AGENT, TOOLS)):
        turns = turns_of(chat, tools)
        for turn, played in zip(turns, template.render(chat, turns), strict=True):
            assert not isinstance(played, Exception), played
            prompt, response, causes = played
            said = chat[turn.place]
            for text in (said.content, said.reasoning, *(call.call_id for call in said.calls)):
                assert text in response
            for message in chat[: turn.place]:
                assert message.role == "assistant" or message.content in prompt
            assert not tools or "depth" in prompt
            assert response.endswith(">") and "draftgram" not in prompt + response
            assert causes <= {NO_REASONING} or chat is AGENT
            for tag, cause in (("think>", "reasoning"), ("tool_call>", "tool calls")):
                is_counted = f"the chat template has no form for {cause}" in causes
                assert tag not in response or tag in SOURCES[name] or is_counted
            if prompt.rstrip().endswith("<think>"):
                assert response.count("</think>") == 1 and "<think>" not in response


DEEPSEEK_CALL = (
    "<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>depth\n"
    '```json\n{"lake": "Bled"}\n```<|tool_call_end|><|tool_calls_end|><|end_of_sentence|>'
).translate({ord("|"): "\N{FULLWIDTH VERTICAL LINE}", ord("_"): "\N{LOWER ONE EIGHTH BLOCK}"})
DEEPSEEK_END = DEEPSEEK_CALL[DEEPSEEK_CALL.rindex("<") :]
XML_CALL = (
    "<tool_call>\n<function=depth>\n<parameter=lake>\nBled\n</parameter>\n</function>\n</tool_call>"
)
SAYING, CALLING = answer("Deep."), answer("", "Bled")
THINKING = answer("Deep.", reasoning="Hm.")
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "message", "written"),
    [
        ("cohere2", SAYING, "Deep.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("deepseek_r1_distill", CALLING, f"\n</think>\n\n{DEEPSEEK_CALL}"),
        ("deepseekv3", THINKING, f"Hm.\n</think>\n\nDeep.{DEEPSEEK_END}"),
        ("deepseekv3_v3", CALLING, DEEPSEEK_CALL),
        ("deepseekv3_v4", CALLING, DEEPSEEK_CALL),
        ("deepseekv3_v6", THINKING, f"Hm.</think>Deep.{DEEPSEEK_END}"),
        ("gemma3", SAYING, "Deep.<end_of_turn>"),
        ("gemma4", THINKING, "<|channel>thought\nHm.\n<channel|>Deep.<turn|>"),
        ("gemma4_v9", SAYING, "Deep.<turn|>"),
        ("glm4_7", SAYING, "</think>Deep.<|user|>"),
        ("glm5_1", THINKING, "Hm.</think>Deep.<|user|>"),
        ("gptoss", THINKING, f"{ANALYSIS}<|channel|>final<|message|>Deep.<|return|>"),
        (
            "gptoss",
            answer("", "Bled", reasoning="Hm."),
            f"{ANALYSIS} to=functions.depth<|channel|>commentary json"
            '<|message|>{"lake": "Bled"}<|call|>',
        ),
        ("idefics3", SAYING, " Deep.<end_of_utterance>"),
        ("llama3_1", CALLING, '{"name": "depth", "parameters": {"lake": "Bled"}}<|eot_id|>'),
        ("llama3_1_v2", SAYING, "Deep.<|eot_id|>"),
        ("llava_next", SAYING, " Deep.</s>"),
        ("mistral_medium_3_5", THINKING, "[THINK]Hm.[/THINK]Deep.<eos>"),
        ("nemotron_3_nano", CALLING, f"</think>\n{XML_CALL}\n<|im_end|>"),
        ("phi3", SAYING, "Deep.<|end|>"),
        ("qwen3", answer("<think>Hm.</think>Deep."), "<think>\nHm.\n</think>\n\nDeep.<|im_end|>"),
        ("qwen3", answer("Write </think>."), "<think>\n\n</think>\n\nWrite </think>.<|im_end|>"),
        ("qwen3_5_nothink", THINKING, "Hm.\n</think>\n\nDeep.<|im_end|>"),
        ("qwen3_5_nothink", answer("Hm.\n</think>\n\nDeep."), "Hm.\n</think>\n\nDeep.<|im_end|>"),
    ],
    ids=lambda value: value if isinstance(value, str) and value in SOURCES else "",
)
def test_what_a_model_writes(with_template, name, message, written):
    tokenizer = with_template(name)
    for chat in ([user("Bled?"), message], [*PLAIN, user("Bled?"), message]):
        requests, encoder = encoded(tokenizer, chat)
        assert tokenizer.decode(requests[-1].response) == written
        assert set(encoder.approximated) <= {NO_REASONING}


@pytest.mark.parametrize("name", ["gptoss", "qwen3", "nemotron_3_nano", "gemma4_v10", "glm4_7"])
def test_prompts_are_the_servers(with_template, name):
    tokenizer, options = with_template(name), {"enable_thinking": True}
    chat = [user("Bled?"), answer("", "Bled", reasoning="Hm."), result("Bled"), THINKING, *PLAIN]
    call = {"id": "00000Bled", "function": {"name": "depth", "arguments": {"lake": "Bled"}}}
    sent = [{"role": message.role, "content": message.content} for message in chat]
    thought = {"reasoning_content": "Hm.", "thinking": "Hm."}
    sent[1] |= {"tool_calls": [call], **thought}
    sent[2] |= {"tool_call_id": call["id"]}
    sent[3] |= thought
    turns = turns_of(chat, **options)
    options |= {"add_generation_prompt": True, "tokenize": False}
    served = [tokenizer.apply_chat_template(sent[: turn.place], **options) for turn in turns]
    assert [played.prompt for played in ChatTemplate(tokenizer).render(chat, turns)] == served


@pytest.mark.parametrize(
    ("name", "message", "written"),
    [
        ("cohere2", answer("It is"), "It is"),
        ("qwen3", answer(reasoning="Let me"), "<think>\nLet me"),
        ("deepseekv3", answer(reasoning="Let me"), "Let me"),
        ("qwen3_coder", CALLING, XML_CALL),
        ("qwen3_coder", cut_call('{"lake": "Bl'), XML_CALL.partition("ed\n")[0]),
        ("qwen3_coder", cut_call('{"lake": "Bled", "u'), XML_CALL.split("</f")[0] + "<parameter="),
        ("qwen3_coder", cut_call(""), XML_CALL.partition("lake")[0]),
        ("deepseekv3_v3", cut_call('{"lake": "Bl'), DEEPSEEK_CALL.partition('ed"')[0]),
        ("llama3_1", cut_call('{"lake": "Bl'), '{"name": "depth", "parameters": {"lake": "Bl'),
    ],
)
def test_a_response_that_was_cut_off_is_not_closed(with_template, name, message, written):
    tokenizer = with_template(name)
    exchange = Exchange([user("Bled?")], responses=[Response(message, ending="cut off")])
    (request,) = Encoder(tokenizer, pytest.fail).chat_requests([exchange])
    assert tokenizer.decode(request.response) == written


@pytest.mark.parametrize("name", SOURCES)
def test_a_call_that_was_cut_off_ends_at_the_cut(with_template, name):
    chat = [user("Bled?"), cut_call('{"days": [1, 2], "lake": "Bl')]
    (turn,) = ChatTemplate(with_template(name)).render(chat, turns_of(chat, TOOLS, True))
    assert turn.response.endswith("Bl") and "input" not in turn.response


@pytest.mark.parametrize("name", ["qwen3_6", "glm4moe", "gptoss", "llama3_1", "gemma4_v5"])
@pytest.mark.parametrize("half", ["\\", r"\u00", r"\ud83d", r"\ud83d\ude"])
def test_a_call_that_was_cut_within_an_escape_keeps_its_text(with_template, name, half):
    chat = [user("Bled?"), cut_call(r'{"lake": "\\u Bl' + half)]
    (turn,) = ChatTemplate(with_template(name)).render(chat, turns_of(chat, TOOLS, True))
    assert turn.response.endswith(r"\u Bl")


@pytest.mark.parametrize("name", ["gemma4", "deepseekv4_1_flash", "qwen3"])
def test_a_call_that_was_cut_off_starts_as_the_whole_one(with_template, name):
    chats = [user("Bled?"), cut_call('{"lake": "Bl')], [user("Bled?"), answer("", "Bled")]
    template = ChatTemplate(with_template(name))
    (cut,), (whole,) = (template.render(chat, turns_of(chat, TOOLS, True)) for chat in chats)
    assert whole.response.startswith(f"{cut.response}ed")


@pytest.mark.parametrize(
    ("name", "said", "prompt_end", "written", "guesses"),
    [
        ("qwen3", {}, "</think>\n\nIt is", " deep.<|im_end|>", 1),
        ("qwen3", {"continue_final_message": True}, "</think>\n\nIt is", " deep.<|im_end|>", 0),
        ("gemma3", {}, "model\nIt is", " deep.<end_of_turn>", 1),
        (CHATML, {"continue_final_message": False}, "assistant\n", " deep.<|im_end|>", 0),
    ],
)
def test_a_response_goes_on_from_its_prefill(
    with_template, name, said, prompt_end, written, guesses
):
    tokenizer = with_template(name)
    chat = [{"role": "user", "content": "Bled?"}, {"role": "assistant", "content": "It is"}]
    logged = read_record({"request": {"messages": chat, **said}, "response": " deep."}, Fields())
    encoder = Encoder(tokenizer, pytest.fail)
    (request,) = encoder.chat_requests(logged)
    assert tokenizer.decode(request.prompt).endswith(prompt_end)
    assert (tokenizer.decode(request.response), encoder.approximated.total()) == (written, guesses)


GOES_ON = {"continue_final_message": True}


@pytest.mark.parametrize(
    ("prefill", "said", "response", "written", "guesses"),
    [
        ({"content": "It is"}, {**GOES_ON, "echo": True}, {"content": "It is deep."}, " deep.", 0),
        ({"content": "It is", "prefix": True}, {}, {"content": "It is deep."}, " deep.", 0),
        ({"content": "It is", "prefix": True}, {}, {"content": " deep."}, " deep.", 0),
        ({"content": "ha"}, GOES_ON, {"content": "ha"}, "ha", 0),
        (
            {"content": "<think>\nOkay"},
            GOES_ON,
            {"content": "42", "reasoning_content": ", so."},
            ", so.\n</think>\n\n42",
            0,
        ),
        ({"content": "It is"}, GOES_ON, {"content": ".", "reasoning": " deep"}, " deep.", 1),
    ],
)
def test_a_prefill_may_be_echoed_or_open_reasoning(
    with_template, prefill, said, response, written, guesses
):
    tokenizer = with_template("qwen3")
    chat = [{"role": "user", "content": "Bled?"}, {"role": "assistant", **prefill}]
    record = {"request": {"messages": chat, **said}, "response": {"message": response}}
    encoder = Encoder(tokenizer, pytest.fail)
    (request,) = encoder.chat_requests(read_record(record, Fields()))
    assert tokenizer.decode(request.prompt).endswith(prefill["content"])
    assert tokenizer.decode(request.response) == f"{written}<|im_end|>"
    assert encoder.approximated.total() == guesses


@pytest.mark.parametrize("name", SOURCES)
def test_a_prefill_is_never_played_as_the_models_own(with_template, name):
    chat = [user("Bled?"), answer("It is"), answer(" deep.")]
    turns = [Turn(1, [], {}, True, ""), Turn(2, [], {}, False, "", is_prefilled=True)]
    _, played = ChatTemplate(with_template(name)).render(chat, turns)
    assert played.prompt.endswith("It is") and played.response.startswith(" deep.")


def test_approximated_responses_are_counted_by_cause(with_template):
    def causes(name, chat):
        counts = encoded(with_template(name), chat, TOOLS)[1].approximated
        return {cause.rpartition(" for ")[2]: count for cause, count in counts.items()}

    assert causes("qwen3", AGENT) == {}
    assert causes("gptoss", AGENT[:7]) == {"parallel tool calls": 2, "text beside a tool call": 2}
    expected = {"these tools": 2, "tool calls": 2, "reasoning": 2, "a tool message": 1}
    assert causes("gemma3", AGENT[:7]) == expected
    assert causes("gemma3", [AGENT[0], SAYING, *PLAIN]) == {"these tools": 3, "a greeting": 3}
    broken = [user("Bled?"), Message("assistant", calls=[ToolCall("depth", '{"lake": "Bl')])]
    assert causes("qwen3", broken) == {}
    assert causes("deepseekv3", PLAIN)[NO_REASONING] == 2
    assert causes("gemma3", [user("Hello."), *PLAIN])["two questions in a row"] == 2
    assert causes("qwen3_coder", broken) == {"a tool call's arguments are not a JSON object": 1}


def test_a_tokenizer_may_have_a_template_of_its_own_for_tools(with_template):
    tokenizer = with_template({"default": CHATML, "tool_use": SOURCES["qwen3_coder"]})
    (request,), encoder = encoded(tokenizer, [user("Bled?"), CALLING], TOOLS)
    assert tokenizer.decode(request.response) == f"{XML_CALL}<|im_end|>"
    assert not encoder.approximated


NUMBERED = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")


@pytest.mark.parametrize(
    "name", [*(name for name in SOURCES if "training" not in name), NUMBERED], ids=lambda s: s[:30]
)
def test_a_long_chat_gives_the_prompts_of_whole_renderings(with_template, name, monkeypatch):
    tokenizer, chat = with_template(name), long_chat(8, seed=name)
    requests, _ = encoded(tokenizer, chat)
    monkeypatch.setattr(chat_prompts, "_edit_from_excerpt", lambda *_: None)
    whole = [played.prompt for played in ChatTemplate(tokenizer).render(chat, turns_of(chat))]
    assert [tokenizer.decode(request.prompt) for request in requests] == whole
    assert requests[-1].prompt.tolist() == tokenizer.encode(whole[-1])


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseekv3", "mistral_v2", "gemma3"])
@pytest.mark.parametrize("is_one_task", [False, True])
def test_work_grows_linearly_with_the_turns(with_template, name, is_one_task, monkeypatch):
    tokenizer, sizes = with_template(name), []
    for method in ("apply_chat_template", "encode"):

        def counting(text, real=getattr(tokenizer, method), **options):  # noqa: B008
            sizes.append(len(str(text)))
            return real(text, **options)

        monkeypatch.setattr(tokenizer, method, counting)

    def work_per_turn(rounds):
        steps = [m for n in range(2 * rounds) for m in (answer("", f"L{n}"), result(f"L{n}"))]
        sizes.clear()
        chat = [user("Go."), *steps, SAYING] if is_one_task else long_chat(rounds)
        requests, _ = encoded(tokenizer, chat)
        return sum(sizes) / len(requests)

    assert work_per_turn(60) < 1.3 * work_per_turn(15)


def test_prompts_share_memory_before_and_after_the_spool(with_template):
    requests, _ = encoded(with_template(CHATML), long_chat(40))
    rewritten, _ = encoded(with_template("qwen3"), long_chat(8))
    kept = spool.Spool([Conversation(requests, None), Conversation(rewritten, None)])
    (loaded, _), (loaded_rewritten, _) = kept
    kept.close()
    for before, after in zip(requests + rewritten, loaded + loaded_rewritten, strict=True):
        assert np.array_equal(before.prompt, after.prompt) and before[1:] == after[1:]
    for played in (requests, loaded):
        arrays = {id(request.prompt.base): request.prompt.base.size for request in played}
        assert sum(arrays.values()) < 4 * len(played[-1].prompt)


@pytest.mark.parametrize(
    ("name", "logged", "written"),
    [
        ("deepseekv3", "Let me see", "Let me see"),
        ("deepseekv3", "<think>\nLet me see", "Let me see"),
        ("nemotron_3_nano", "Let me see", "Let me see"),
        ("qwen3", "<think>\nLet me see", "<think>\nLet me see"),
    ],
)
def test_reasoning_that_is_cut_off_stays_open(with_template, name, logged, written):
    chat = [user("Two and two?"), answer(logged)]
    (turn,) = ChatTemplate(with_template(name)).render(chat, turns_of(chat, is_cut_off=True))
    assert (turn.response, turn.approximations) == (written, set())
