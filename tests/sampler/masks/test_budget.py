"""What a slow grammar can cost the rest of its batch, on a clock that only its masks advance."""

import time
from dataclasses import replace

import pytest
import torch.distributed as dist

import draftgram as dg
from tests.corpus.store.test_ranks import run_ranks
from tests.sampler import decoding as d
from tests.sampler.decoding import greedy, letters, started

ways = pytest.mark.parametrize("way", d.WAYS)
SCRIPT = letters("abc ") * 200
BUDGET = 0.05


class SlowGrammar:
    """Stands in for a slot's xgrammar matcher, and takes `seconds` for each mask."""

    def __init__(self, sampler, patch, seconds):
        matcher = sampler._masks.matchers.by_slot[0]
        self.inner, matcher._inner = matcher._inner, self
        self.seconds, self.spent = seconds, 0.0
        patch.setattr(time, "thread_time", lambda: self.spent)
        patch.setattr(time, "monotonic", lambda now=time.monotonic: now() + self.spent)

    def fill_next_token_bitmask(self, *args):
        self.spent += self.seconds
        return self.inner.fill_next_token_bitmask(*args)

    def traverse_draft_tree(self, children, siblings, tokens, masks, seconds):
        affordable = int(seconds / self.seconds) + 1 if self.seconds else len(tokens)
        self.spent += self.seconds * min(affordable, len(tokens))
        self.inner.traverse_draft_tree(children, siblings, tokens, masks)
        return affordable >= len(tokens)

    def __getattr__(self, name):
        return getattr(self.inner, name)


def decode(sampler, slots, steps, hints=None):
    """Offers every row the next seven tokens. Returns each step's statuses, and the outputs."""
    outputs, statuses = {slot: [] for slot in slots}, []
    for _ in range(steps):
        drafts = [d.chain(SCRIPT[len(outputs[slot]) :][:7]) for slot in slots]
        if hints:
            sampler.hints(d.ints(sampler, slots), wait=hints != "ahead")
        if hints == "nodes":
            sampler.refine_hints(d.ints(sampler, slots), d.make_tree(sampler, drafts))
        statuses.append(d.step(sampler, slots, outputs, drafts, d.wanting(SCRIPT)))
    assert all(output == SCRIPT[: len(output)] for output in outputs.values())
    return statuses, [len(output) for output in outputs.values()]


def two_requests(way, **options):
    return started(way, greedy("letters"), greedy("letters"), mask_threads=1, **options)


@ways
@pytest.mark.parametrize("hints", [None, "root", "nodes", "ahead"])
def test_a_slow_grammar_loses_drafts_until_it_keeps_to_its_budget(way, hints, monkeypatch):
    sampler = two_requests(way)
    slow = SlowGrammar(sampler, monkeypatch, 0.02)
    statuses, (slow_tokens, other_tokens) = decode(sampler, [0, 1], 40, hints)
    assert not any(map(any, statuses))
    assert other_tokens == 8 * 40 and 40 < slow_tokens < other_tokens
    assert slow.spent <= (40 + 20) * BUDGET


@ways
def test_a_grammar_too_slow_for_a_set_budget_ends_alone(way, monkeypatch, caplog):
    sampler, seconds = two_requests(way, mask_budget=BUDGET), 0.3
    slow = SlowGrammar(sampler, monkeypatch, seconds)
    statuses, (_, other_tokens) = decode(sampler, [0, 1], 8)
    assert statuses[2] == [0, 0] and statuses[-1] == [dg.Status.GRAMMAR_FAILED, 0]
    assert other_tokens == 8 * 8 and "mask_budget" in caplog.text
    assert slow.spent <= 10 * BUDGET + 4 * seconds


@ways
@pytest.mark.parametrize(("options", "seconds"), [({}, 0.4), ({}, 60), ({"mask_deadline": 0.1}, 9)])
def test_without_a_set_budget_no_grammar_is_ended(way, options, seconds, monkeypatch):
    sampler = two_requests(way, **options)
    SlowGrammar(sampler, monkeypatch, seconds)
    statuses, (slow_tokens, other_tokens) = decode(sampler, [0, 1], 12)
    assert not any(map(any, statuses)) and 12 <= slow_tokens < 15 and other_tokens == 8 * 12


@ways
def test_one_long_pause_ends_nothing(way, monkeypatch):
    sampler = two_requests(way, mask_budget=BUDGET)
    slow = SlowGrammar(sampler, monkeypatch, 5.0)
    decode(sampler, [0, 1], 1)
    slow.seconds = 0.0
    for _ in range(5):
        assert d.step(sampler, [0, 1], {}, [[], []], d.wanting(SCRIPT)) == [0, 0]


@ways
def test_a_large_schema_on_a_slow_machine_keeps_all_its_drafts(way, monkeypatch):
    steady = replace(d.grammar("letters"), may_grow_slow=False)
    params = dg.SamplingParams(temperature=0, grammar=steady)
    sampler = started(way, params, params, mask_threads=1)
    SlowGrammar(sampler, monkeypatch, 0.1)
    assert decode(sampler, [0, 1], 20, "root") == ([[0, 0]] * 20, [160, 160])


@ways
def test_a_request_that_holds_up_nobody_goes_on(way, monkeypatch):
    sampler = two_requests(way, mask_budget=BUDGET)
    SlowGrammar(sampler, monkeypatch, 3.0)
    assert decode(sampler, [0], 5) == ([[0]] * 5, [5])


@ways
def test_one_pause_costs_no_drafts_and_without_a_budget_nothing_does(way, monkeypatch):
    for options, seconds in (({}, 0.04), ({"mask_budget": None}, 9.0)):
        sampler = two_requests(way, **options)
        with monkeypatch.context() as patch:
            SlowGrammar(sampler, patch, seconds)
            assert decode(sampler, [0, 1], 1) == ([[0, 0]], [8, 8])


@ways
def test_a_deadline_bounds_each_step(way, monkeypatch):
    sampler = two_requests(way, mask_deadline=0.025, mask_budget=None)
    slow = SlowGrammar(sampler, monkeypatch, 0.01)
    _, (slow_tokens, other_tokens) = decode(sampler, [0, 1], 4)
    assert slow.spent <= 4 * (0.025 + slow.seconds) and 4 <= slow_tokens < other_tokens == 32


def on_ranks_of_which_one_is_slow(rank):
    results = []
    for group, budget in ((None, "auto"), (dist.group.WORLD, "auto"), (dist.group.WORLD, BUDGET)):
        sampler = two_requests("lazy", process_group=group, mask_budget=budget)
        with pytest.MonkeyPatch.context() as patch:
            SlowGrammar(sampler, patch, 0.8 * rank)
            results.append(decode(sampler, [0, 1], 10, "nodes"))
    return results


def test_ranks_decide_by_the_slowest_clock_or_by_none():
    quick, slow = run_ranks(on_ranks_of_which_one_is_slow, 2)
    assert quick == slow
    (_, unbounded_tokens), (by_default, (slow_tokens, _)), (statuses, _) = quick
    assert by_default == [[0, 0]] * 10 and 10 <= slow_tokens < 80
    assert unbounded_tokens == [80, 80] and statuses[-1] == [dg.Status.GRAMMAR_FAILED, 0]
