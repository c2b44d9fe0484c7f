"""The speed-ups that `draftgram replay --step-times` estimates."""

import json
import random
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread

from draftgram.cli import replay
from draftgram.replay import sample
from draftgram.replay.estimate import Estimator
from draftgram.replay.step_times import StepTimes
from tests.cli.replaying import COLOURS, COUNTING, conversation, quick_start, report, run
from tests.integrations.transformers.models import tiny_model

__all__ = ["quick_start", "report"]

VLLM = "--engine vllm --step-times times.json"


def write_times(seconds_by_tokens):
    times = {"tokens": list(seconds_by_tokens), "seconds": list(seconds_by_tokens.values())}
    Path("times.json").write_text(json.dumps(times))


@pytest.mark.parametrize(
    ("engine", "flag"),
    [("vllm", '"num_speculative_tokens": 3'), ("sglang", "--speculative-num-draft-tokens 4")],
)
def test_drafts_pay_only_while_a_step_has_room_for_them(report, engine, flag):
    # Four tokens cost what one does. From there, each costs as much as the first four.
    write_times({1: 0.01, 4: 0.01, 404: 4.01})
    trace = [conversation(3 * COUNTING, COUNTING)] * 4
    options = f"--engine {engine} --step-times times.json --concurrency 4 1"
    alone, full = report(trace, options)["estimates"]
    assert (alone["concurrency"], alone["drafts"]) == (1, 3)
    assert alone["speed_up"] == pytest.approx(4)
    assert alone["prompt_lookup"] == {"speed_up": pytest.approx(4), "drafts": 3}
    assert flag in alone["flags"]
    assert (full["speed_up"], full["drafts"], full["flags"]) == (1, 0, None)


def test_an_engine_that_packs_rows_pays_for_useful_nodes_alone(report):
    write_times({1: 0.01, 8: 0.01, 108: 1.01})
    trace = [conversation(3 * COUNTING, 5 * COUNTING), conversation("Paint a wall in", COLOURS)]
    options = "--step-times times.json --concurrency 2 --engine"
    (packed,), (padded,) = (
        report(trace, f"{options} {engine}")["estimates"] for engine in ("transformers", "sglang")
    )
    assert packed["speed_up"] > padded["speed_up"] > 1


def test_estimates_are_printed_and_drawn_with_their_doubts(capsys):
    write_times({1: 0.01, 2: 0.01})
    options = "--engine vllm --step-times times.json --concurrency 1 8 --plot gains.png"
    assert run([conversation(3 * COUNTING, COUNTING)], options) == 0
    out, err = capsys.readouterr()
    *_, heading, row, assumption = out.splitlines()
    assert heading.startswith("concurrency") and assumption.startswith("Assumed: ")
    assert row.split()[:2] == ["1", "12.00x"]
    assert "no estimate for concurrency 8: the log is too short" in err
    assert "more tokens than any that was timed" in err
    assert imread("gains.png").std() > 0


def test_step_times_lie_between_those_of_the_nearest_batches():
    batches = {
        "1": {"tokens": [1, 9], "seconds": [1, 2]},
        "5": {"tokens": [5, 9], "seconds": [3, 4]},
    }
    times = StepTimes({"batches": batches})
    assert [times.curve(rows)(9) for rows in (1, 3, 5, 9)] == [2, 3, 4, 4]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1, 2", "Extra data"),
        ("[]", 'lists of "tokens" and "seconds"'),
        ('{"tokens": [1, 2], "seconds": [1]}', "equally long"),
        ('{"tokens": [1, 2], "seconds": [1, -1]}', "seconds must be positive"),
        ('{"tokens": [1], "seconds": [1]}', "at least two token counts"),
        ('{"batches": {"many": {}}}', "must be batch sizes"),
        ('{"batches": [1]}', "must map batch sizes"),
    ],
)
def test_bad_step_times_are_named(capsys, text, cause):
    Path("times.json").write_text(text)
    assert run([conversation("a", "b")], "--engine vllm --step-times times.json") != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert "times.json" in message
    assert cause in message


def noise(rng, count):
    return [rng.randrange(100, 40_000) for _ in range(count)]


def exchange(prompt, response):
    return {"prompt_token_ids": prompt, "output_ids": response}


@pytest.mark.parametrize("engine", ["vllm", "sglang", "transformers"])
def test_the_long_requests_that_end_a_log_do_not_decide_its_speed_up(report, engine):
    rng = random.Random(0)
    copied = noise(rng, 200)
    log = [exchange(noise(rng, 4), noise(rng, 10)) for _ in range(24)] + [exchange(copied, copied)]
    write_times({1: 0.010, 64: 0.012, 512: 0.040})
    options = f"--engine {engine} --step-times times.json --concurrency 1 4 16"
    estimates = report(log, options)["estimates"]
    speed_ups = [estimate["speed_up"] for estimate in estimates]
    assert speed_ups == sorted(speed_ups, reverse=True)
    assert all(1 < e["speed_up"] < e["tokens_per_step"] < 440 / 240 for e in estimates)


def test_noisy_step_times_give_no_speed_up_above_the_tokens_per_step(report):
    write_times({1: 0.02, 2: 0.01, 64: 0.01})
    (estimate,) = report([conversation(3 * COUNTING, COUNTING)], VLLM)["estimates"]
    assert estimate["speed_up"] == estimate["tokens_per_step"] == 12


def test_prompt_lookup_pays_for_the_steps_in_which_it_drafts(report):
    # Of 4 requests' 56 steps, 8 gain six tokens from five drafts, and 48 have no draft.
    write_times({2: 0.010, 12: 0.011, 100: 1.0})
    log = [conversation(3 * COUNTING, COUNTING), conversation("Paint a wall in", COLOURS)] * 4
    (estimate,) = report(log, f"{VLLM} --concurrency 2")["estimates"]
    mean_seconds = 0.010 + 0.001 * 8 / 56
    assert estimate["prompt_lookup"] == {
        "speed_up": pytest.approx(96 / 56 * 0.010 / mean_seconds),
        "drafts": 5,
    }


def test_a_log_that_fills_no_batch_still_gets_its_report(report):
    write_times({1: 0.01, 64: 0.01})
    result = report([conversation("Count", COUNTING)], f"{VLLM} --concurrency 2 8 --plot g.png")
    assert (result["estimates"], result["unfilled_concurrencies"]) == ([], [2, 8])


@pytest.fixture
def whole_and_sampled(report, monkeypatch):
    def estimate(log, options):
        write_times({1: 0.01, 64: 0.012})
        (whole,) = report(log, f"{VLLM} {options}")["estimates"]
        monkeypatch.setattr(replay, "_SAMPLED_TOKENS", 300)
        monkeypatch.setattr(sample, "_SPAN", 32)
        (sampled,) = report(log, f"{VLLM} {options}")["estimates"]
        assert (whole["sampled"], sampled["sampled"]) == (False, True)
        return whole, sampled

    return estimate


def test_a_sample_has_the_text_before_it_in_its_history(whole_and_sampled):
    rng = random.Random(0)
    texts = [noise(rng, rng.randrange(30, 200)) for _ in range(10)]
    log = [exchange(noise(rng, 3), text) for text in 2 * texts]
    whole, sampled = whole_and_sampled(log, "--concurrency 2")
    assert sampled["speed_up"] == pytest.approx(whole["speed_up"], rel=0.1)
    assert 1.4 < sampled["speed_up"] < 2 < sampled["warm"]["speed_up"]


def test_the_report_says_so_if_only_prompt_lookup_was_sampled(whole_and_sampled):
    rng = random.Random(0)
    whole_and_sampled([exchange([7], noise(rng, 70)) for _ in range(16)], "--concurrency 16")


def test_a_sample_knows_no_more_of_requests_in_flight_than_a_server(whole_and_sampled):
    rng = random.Random(0)
    groups = [[exchange(noise(rng, 3), noise(rng, 150))] * 4 for _ in range(3)]
    whole, sampled = whole_and_sampled([record for g in groups for record in g], "--concurrency 4")
    assert whole["tokens_per_step"] == sampled["tokens_per_step"] == 1


def test_a_sample_is_placed_where_it_is_like_the_whole(whole_and_sampled):
    # The sample's period is that of the log, and only its second span is partly copied.
    rng = random.Random(0)
    log = []
    for _ in range(10):
        copied = noise(rng, 44)
        log.append(exchange(copied, copied + noise(rng, 84)))
    whole, sampled = whole_and_sampled(log, "--concurrency 1")
    assert sampled["speed_up"] == pytest.approx(whole["speed_up"], rel=0.15)


def test_a_sample_resumes_a_grammar_unless_the_response_broke_it(whole_and_sampled):
    rng = random.Random(0)
    texts = [" ".join(map(str, noise(rng, 20))) for _ in range(8)]
    log = [conversation("Say", json.dumps(text), schema={"const": text}) for text in texts]
    log[4:] = [conversation("Say", text, schema={"const": 1}) for text in texts[4:]]
    whole, sampled = whole_and_sampled(log, "--concurrency 1 --grammar")
    assert 1.4 < sampled["speed_up"] == pytest.approx(whole["speed_up"], rel=0.15)


def test_drafts_that_pay_only_once_warm_are_advised_as_such(capsys):
    rng = random.Random(0)
    texts = [noise(rng, 40) for _ in range(4)]
    write_times({1: 0.010, 2: 0.015, 3: 0.1})
    log = [exchange(noise(rng, 3), text) for text in 2 * texts]
    assert run(log, f"{VLLM} --concurrency 1") == 0
    row = capsys.readouterr().out.splitlines()[-2]
    assert row.split()[1] == "1.00x" and float(row.split()[2][:-1]) > 1.2
    assert "once warm, --speculative-config" in row


def test_the_report_is_printed_before_the_estimates_are_made(capsys, monkeypatch):
    printed, estimate = [], Estimator.estimate

    def note(*arguments):
        printed.append(capsys.readouterr().out)
        return estimate(*arguments)

    monkeypatch.setattr(Estimator, "estimate", note)
    write_times({1: 0.01, 64: 0.01})
    assert run([conversation("Count", COUNTING)], VLLM) == 0
    assert "1 requests, 12 tokens" in printed[0]


@pytest.mark.parametrize(
    ("engine", "flag"), [("vllm", '"merge_steps": 2'), ("sglang", "DRAFTGRAM_SGLANG_MERGE_STEPS=2")]
)
def test_beside_a_drafter_only_runs_longer_than_its_guesses_gain(report, engine, flag):
    write_times({1: 0.01, 12: 0.01, 13: 1.0})
    options = f"--engine {engine} --step-times times.json --concurrency 1"
    options += " --draft-acceptance 0.6 0.4 --draft-seconds 0.0025"
    unpredictable = conversation("Paint a wall in", COLOURS)
    (same,) = report([unpredictable], options)["estimates"]
    assert same["own_drafter"] == {"speed_up": pytest.approx(1.6), "tokens_per_step": 2}
    assert (same["gain"], same["drafts"], same["flags"]) == (1, 2, None)
    # The drafter takes 12 steps for both. Four copy, which a long chain does in two or one.
    (more,) = report([conversation(3 * COUNTING, COUNTING), unpredictable], options)["estimates"]
    assert more["gain"] == pytest.approx(12 / (10 if engine == "vllm" else 9))
    assert flag in more["flags"]


def test_beside_a_drafter_sglang_is_replayed_with_chains(report):
    write_times({1: 0.01, 64: 0.01})
    prompt = " red one two green one three blue one"
    forks = [conversation(prompt, word + "!") for word in (" two", " three")]
    options = "--engine sglang --step-times times.json --concurrency 2"
    (tree,), (chain,) = (
        report(forks, f"{options} {more}")["estimates"] for more in ("", "--draft-acceptance 0")
    )
    assert (tree["tokens_per_step"], chain["tokens_per_step"]) == (2, 4 / 3)


def test_a_draft_model_is_replayed_alone_and_merged(capsys, report, tokenizer):
    model = tiny_model(vocab_size=len(tokenizer))
    model.save_pretrained("drafter")
    own = model.generate(torch.tensor([[7, 8]]), max_new_tokens=12, do_sample=False)[0].tolist()
    write_times({1: 0.01, 64: 0.01})
    options = f"{VLLM} --concurrency 1 --draft-model ./drafter"
    (known,) = report([exchange(own[:2], own[2:])], options)["estimates"]
    assert known["own_drafter"]["tokens_per_step"] == 4
    assert run([conversation(3 * COUNTING, COUNTING)], options) == 0
    out = capsys.readouterr().out
    row = next(line for line in out.splitlines() if "merge_steps" in line)
    assert row.split()[:5] == ["1", "12.00x", "12.00x", "1.00x", "12.00x"]
    assert "set --draft-seconds" in out


def test_the_plot_shows_no_gain_and_only_the_sources_that_drafted(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    write_times({1: 0.01, 64: 0.01})
    assert run([conversation(3 * COUNTING, COUNTING)], f"{VLLM} --plot gains.png") == 0
    gains, along, sources, _ = figures[0].axes
    assert all(axes.get_ylim()[0] < 1 < 12 < axes.get_ylim()[1] for axes in (gains, along))
    assert [label.get_text() for label in sources.get_xticklabels()] == ["context"]
