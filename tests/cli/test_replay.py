"""`draftgram replay`, on traces so small that the protocol gives their counts by hand."""

import json
import re
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import draftgram as dg
from draftgram.cli import replay
from draftgram.replay.players import PromptLookup
from tests.cli.replaying import COLOURS, COUNTING, conversation, quick_start, report, run
from tests.integrations.transformers.models import tiny_model

__all__ = ["quick_start", "report"]

SCHEMA = {
    "type": "object",
    "properties": {"favourite_mountain_range": {"enum": ["Southern Alps of New Zealand"]}},
    "required": ["favourite_mountain_range"],
}
ANSWER = json.dumps({"favourite_mountain_range": "Southern Alps of New Zealand"})


def counts(report):
    return report["requests"], report["tokens"], report["steps"]


def accepted(report):
    return {name: n["accepted"] for name, n in report["sources"].items() if n["accepted"]}


def test_no_token_is_drafted_before_it_is_committed(report, device):
    result = report([conversation("Count", COUNTING)], f"--device {device}")
    assert counts(result) == (1, 12, 12)
    assert result["tokens_per_step"] == 1
    assert accepted(result) == {}


@pytest.mark.parametrize(("nodes", "steps"), [(1, 11), (2, 6), (4, 3), (5, 3), (11, 1), (64, 1)])
def test_a_step_gains_its_path_and_one_token_up_to_the_responses_end(report, device, nodes, steps):
    copy = conversation(2 * COUNTING + " one", COUNTING.removeprefix(" one"))
    result = report([copy], f"--chain --nodes {nodes} --device {device}")
    assert counts(result) == (1, 11, steps)
    assert result["tokens_per_step"] == 11 / steps


def test_a_tree_holds_the_branch_that_a_chain_must_leave_out(report):
    prompt = " red one two green one three blue one"
    forks = [conversation(prompt, word + "!") for word in (" two", " three")]
    assert counts(report(forks)) == (2, 4, 2)
    assert counts(report(forks, "--chain")) == (2, 4, 3)


def test_a_prompt_holds_the_earlier_turns(report, monkeypatch, tokenizer):
    prompts, add_request = [], dg.Drafter.add_request

    def note(drafter, slot, prompt, *more, **options):
        prompts.append(prompt.tolist())
        add_request(drafter, slot, prompt, *more, **options)

    monkeypatch.setattr(dg.Drafter, "add_request", note)
    trace = [conversation("", "a", "b", "", "c", "d", "e", "f"), {"turns": []}]
    assert counts(report([*trace, conversation("g", "h")], "--batch 1")) == (3, 3, 3)
    # Encoded together, the letters would merge.
    assert prompts == [
        tokenizer.convert_tokens_to_ids(list(text)) for text in ("abc", "abcde", "g")
    ]


@pytest.mark.parametrize(("others", "gains"), [(6, False), (7, True)])
def test_eight_are_in_flight_and_the_ninth_drafts_from_their_responses(report, others, gains):
    counting = conversation("Count", COUNTING)
    result = report([counting, *[conversation("Paint", COLOURS)] * others, counting])
    assert list(accepted(result)) == (["history"] if gains else [])
    assert (result["steps"] < result["tokens"]) == gains


def test_each_corpus_is_drafted_from(report):
    Path("numbers.txt").write_text(9 * ("Count" + COUNTING + "\n"))
    Path("colours.jsonl").write_text(9 * (json.dumps("Paint" + COLOURS) + "\n"))
    trace = [conversation("Count one", COUNTING[4:]), conversation("Paint red", COLOURS[4:])]
    result = report(trace, "--chain --nodes 4 --corpus numbers.txt --corpus colours.jsonl")
    assert counts(result) == (2, 22, 6)
    assert list(accepted(result)) == ["corpus"]


def test_a_shared_budget_goes_to_the_request_that_copies(report):
    trace = [conversation(3 * COUNTING, COUNTING), conversation("Paint a wall in", COLOURS)]
    shared, apart = report(trace, "--budget 3"), report(trace, "--nodes 3")
    assert shared["nodes_per_step"] <= 3
    assert shared["steps"] < apart["steps"]
    assert counts(report(trace, "--budget 1")) == (2, 24, 24)


@pytest.mark.parametrize("options", ["--grammar", *(f"--hints {m}" for m in replay.HINT_MODES)])
def test_a_schema_drafts_the_text_that_it_forces(report, options):
    trace = [conversation("Where?", ANSWER, schema=SCHEMA)]
    plain, guided = report(trace), report(trace, options)
    assert guided["tokens"] == plain["tokens"]
    assert guided["steps"] <= 4 < 12 < plain["steps"]
    assert "grammar" in accepted(guided)
    assert "grammar" not in accepted(plain)
    assert guided["refused_schemas"] == guided["refused_responses"] == 0


def test_a_request_goes_on_without_a_grammar_that_fails_it(report):
    trace = [
        conversation("Count", COUNTING, schema=SCHEMA),
        conversation("Paint", COLOURS, schema={"$ref": "#/nowhere"}),
        conversation("Hello", "!"),
    ]
    result = report(trace, "--grammar")
    assert counts(result) == (3, 25, 25)
    assert result["refused_schemas"] == result["refused_responses"] == 1


def test_the_report_in_words_and_the_plot(capsys):
    trace = [conversation(2 * COUNTING, COUNTING)]
    assert run(trace, "--chain --nodes 4 --plot gains.png") == 0
    headline, totals, source, along, warm, prompts, time = capsys.readouterr().out.splitlines()
    assert headline.startswith("4.000 tokens per step (predicted: ")
    assert totals == "1 requests, 12 tokens, 3 steps"
    assert source.split()[:4] == ["context", "9", "of", "9"]
    assert along == "along the log: 4.00 4.00 4.00"
    assert warm == "warm, in its second half: 4.000"
    assert prompts.startswith("24 prompt tokens")
    assert re.fullmatch(r"drafting took [1-9][\d,]* us for each step of the batch, on cpu", time)
    assert imread("gains.png").std() > 0


def test_the_second_half_is_that_of_the_conversations_in_flight(report):
    result = report([conversation("Say", text, "Again", text) for text in (COUNTING, COLOURS)])
    assert result["along_the_log"][0]["tokens_per_step"] == 1
    assert result["warm_tokens_per_step"] >= 4


def test_a_cold_start_shows_along_the_log(report):
    result = report([conversation(f"{n}", COUNTING + COLOURS) for n in range(8)], "--batch 1")
    parts = result["along_the_log"]
    assert [part["until_token"] for part in parts] == list(range(24, 193, 24))
    assert parts[0]["tokens_per_step"] == 1
    assert result["warm_tokens_per_step"] == pytest.approx(
        statistics.harmonic_mean(part["tokens_per_step"] for part in parts[4:])
    )
    assert result["warm_tokens_per_step"] > 1.5 * result["tokens_per_step"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"turns": [', "line 2"),
        ("[1, 2]", 'line 2: expected an object with a list of "turns"'),
        ('{"turns": [7]}', 'line 2: turn 1 needs a string as its "prompt"'),
        ('{"turns": [{"prompt": "a", "response": null}]}', 'a string as its "response"'),
        ('{"turns": [{"prompt": "\\ud800", "response": "b"}]}', 'the "prompt" of turn 1'),
        ('{"turns": [], "schema": 3}', 'line 2: "schema" must be'),
        ('{"turns": [{"prompt": "a", "response": ""}]}', "holds no turn"),
    ],
)
def test_a_bad_trace_is_named_with_its_line(capsys, line, cause):
    assert run([{"turns": []}, line]) != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert "trace.jsonl" in message
    assert cause in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--nodes 65", "--nodes must be from 1 to 64"),
        ("--batch 0", "--batch must be"),
        ("--concurrency 0", "--concurrency must be"),
        ("--draft-steps 0", "--draft-steps must be"),
        ("--draft-acceptance 0.5 --draft-model m", "do not go together"),
        ("--draft-acceptance 0.5", "needs --step-times"),
        ("--draft-acceptance 0.5 --step-times t --engine transformers", "vllm or sglang"),
        ("--draft-acceptance 0.5 0.6 --step-times t --engine vllm", "above the one before it"),
        ("--draft-acceptance 80 --step-times t --engine vllm", "from 1 down to 0"),
        ("--draft-acceptance nan --step-times t --engine vllm", "from 1 down to 0"),
        ("--draft-seconds 0.001 --step-times t --engine vllm", "--draft-model or"),
        ("--draft-seconds inf --draft-model m --step-times t --engine vllm", "0 or more"),
        ("--concurrency 4", "needs --step-times"),
        ("--step-times times.json", "needs an --engine"),
        ("--budget 17", "--budget must be from 1 to --nodes (16)"),
        ("--budget nan", "--budget must be"),
        ("--grammar", 'needs records with a "schema"'),
        ("--corpus absent", "absent: No such file"),
        ("--device tpu", "device must be"),
        ("--plot gains.txt", "--plot must end in"),
        ("--plot absent/gains.png", "does not exist"),
        ("--plot gains.png --budget 2", "does not go with --budget"),
        ("--tokenizer damaged", "cannot load the tokenizer damaged"),
    ],
)
def test_a_bad_option_is_named_before_any_replay(capsys, options, cause):
    Path("damaged").mkdir()
    Path("damaged/tokenizer.json").write_text("{}")
    assert run([conversation("a", "b")], options) != 0
    out, err = capsys.readouterr()
    assert not out
    assert cause in err.splitlines()[-1]


def test_a_plot_without_matplotlib_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert run([conversation("a", "b")], "--plot gains.png") == 2
    assert "draftgram[plot]" in capsys.readouterr().err


LONG = COUNTING + COLOURS


def test_a_corpus_that_holds_the_responses_is_warned_of(capsys):
    trace = [
        conversation("Say", LONG),
        conversation("Say", " " + " ".join("abcdefghijklmnopqrstuvwx")),
    ]
    for text, held in ((LONG, 1), (COLOURS + COUNTING[:20], 0)):
        Path("corpus.txt").write_text(text)
        assert run(trace, "--json --corpus corpus.txt") == 0
        out, err = capsys.readouterr()
        assert json.loads(out)["corpus_overlap"] == {"held": held, "sampled": 2}
        assert ("holds 1 of 2 sampled responses" in err) == bool(held)


def test_vllm_is_replayed_with_chains(report):
    prompt = " red one two green one three blue one"
    forks = [conversation(prompt, word + "!") for word in (" two", " three")]
    vllm, chain, tree = (counts(report(forks, x)) for x in ("--engine vllm", "--chain", ""))
    assert vllm == chain != tree


@pytest.mark.parametrize(
    ("context", "drafted"),
    [
        ([1, 2, 7, 8, 9, 1, 2], [7, 8]),
        ([1, 2, 7, 0, 1, 2, 8, 0, 1, 2], [8, 0]),
        ([1, 2, 7, 5, 1, 2, 8, 6, 1, 2], [7, 5]),
        ([2, 7, 8, 1, 2], []),
        ([3], []),
    ],
)
def test_prompt_lookup_follows_the_first_of_the_longest_matches(context, drafted):
    (draft,) = PromptLookup(2).propose([0], [np.array(context, np.int32)])
    assert draft.tokens == drafted


def test_failed_requests_are_counted_by_cause_and_printed_as_text(capsys):
    question = {"messages": [{"role": "user", "content": "Count"}]}
    answer = {"choices": [{"message": {"role": "assistant", "content": COUNTING}}]}
    failure = {"request": question, "response": {"error": {"message": "over\x1b[2Jloaded"}}}
    assert run([failure, {"request": question, "response": answer}, failure]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("1 requests, 13 tokens")  # The chat's end token is one of them.
    assert lines[-1].startswith("skipped 2: ")
    assert "\x1b" not in lines[-1]


def test_a_prediction_in_the_log_is_drafted_from(report):
    turn = {"prompt": "Count", "response": COUNTING, "prediction": COUNTING}
    result = report([{"turns": [turn]}], "--chain --nodes 6")
    assert counts(result) == (1, 12, 2)
    assert list(accepted(result)) == ["prediction"]


def test_a_draft_model_drafts_what_no_text_shows(report, tokenizer):
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=24)
    model.save_pretrained("drafter")
    records = []
    # One token, a short request that frees its row early, and one too long for the model.
    for prompt, length in (([7], 16), ([8, 9], 4), ([10, 11, 12], 12), ([13] * 30, 3)):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=length, do_sample=False)
        records.append({"prompt_token_ids": prompt, "output_ids": ids[0, len(prompt) :].tolist()})
    alone, merged = (report(records, f"--batch 2 {x}") for x in ("", "--draft-model ./drafter"))
    assert merged["tokens"] == alone["tokens"] == 35
    assert merged["steps"] < 0.7 * alone["steps"]
    assert accepted(merged)["merged"] > 10


@pytest.mark.parametrize(("record", "status"), [({"turns": [{"prompt": 1}]}, 2), ("{oops", 1)])
def test_a_record_of_the_wrong_shape_is_a_wrong_argument(capsys, record, status):
    assert run([conversation("a", "b"), record]) == status
    assert "trace.jsonl, line 2" in capsys.readouterr().err


def test_an_empty_chat_is_skipped(report):
    result = report([{"id": "a", "conversations": []}, conversation("a", "b")])
    assert (result["requests"], result["skipped"]) == (1, {"an empty chat": 1})


def test_a_prediction_may_be_longer_than_every_request(report):
    turn = {"prompt": "Count", "response": COUNTING, "prediction": COUNTING + 1500 * COLOURS}
    assert accepted(report([{"turns": [turn]}]))["prediction"] > 8
