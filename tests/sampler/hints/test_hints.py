"""Grammar hints, in the three ways that the sampler offers them."""

import random

import pytest
import torch
import xgrammar
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import draftgram as dg
from draftgram.kernels.hints import JUMP
from tests.sampler import decoding as d

ways = pytest.mark.parametrize("way", d.WAYS)
TEXT = '{"name": "the", "colour": "green", "tags": [true, false]}'


def read(hints, slot):
    """The slot's hints as {path: (forced token, allowed tokens or None)}, without the jumps."""
    paths, found = [], {}
    for token, parent, forced, row in hints.nodes[slot, : hints.sizes[slot]].tolist():
        paths.append((*paths[parent], token) if paths else ())
        if token != JUMP:
            assert paths[-1] not in found
            found[paths[-1]] = forced, d.mask_tokens(hints.masks[row]) if row >= 0 else None
    return found


def check_true(hints, slot, name, output):
    """A token is forced where text is. A mask is the grammar's, or there a little wider."""
    past = output[: hints.lengths[slot].item() - len(d.PROMPT)]
    for path, (forced, allowed) in read(hints, slot).items():
        true = d.allowed_after(name, [*past, *path])
        if forced >= 0:
            assert forced in true and true <= allowed
        else:
            assert allowed in (true, None)
        matcher = xgrammar.GrammarMatcher(d.grammar(name).compiled)
        assert all(map(matcher.accept_token, [*past, *path]))
        text = "" if matcher.is_terminated() else matcher.find_jump_forward_string()
        if text:  # xgrammar names no text from inside a character.
            assert forced == d.encode(text)[0]


def started(way, name="person", *, sampler_options=None, **options):
    sampler = d.make_sampler(way, **sampler_options or {})
    sampler.add_request(1, d.PROMPT, dg.SamplingParams(grammar=d.grammar(name), **options))
    return sampler, d.ints(sampler, [1])


@ways
def test_waiting_gives_the_forced_chain_after_the_last_verify(way):
    sampler, slots = started(way)
    opening, script, outputs = d.encode('{"name": "'), d.encode(TEXT), {}
    hints = sampler.hints(slots)
    assert list(read(hints, 1)) == [tuple(opening[:n]) for n in range(len(opening) + 1)]
    assert hints.sizes.count_nonzero() == 1
    while not d.step(sampler, [1], outputs, [[]], d.wanting(script))[0]:
        assert sampler.hints(slots).lengths[1] == len(d.PROMPT) + len(outputs[1])
        check_true(hints, 1, "person", outputs[1])


@ways
def test_refining_adds_each_allowed_node_with_its_own_forced_chain(way):
    sampler, slots = started(way, "(red|green) name is")
    r, g, x = (d.encode(letter)[0] for letter in "rgx")
    hints, tree = sampler.hints(slots), d.make_tree(sampler, [[(r, 0), (x, 0), (r, 2), (g, 0)]])
    assert list(read(hints, 1)) == [()]
    assert sampler.refine_hints(slots, tree)
    assert not sampler.refine_hints(slots, tree)
    check_true(hints, 1, "(red|green) name is", [])
    texts = {d.decode(path) for path in read(hints, 1)}
    assert {"red name is", "green name is"} < texts and "x" not in texts


def test_a_run_of_forced_text_costs_one_mask_until_a_draft_leaves_it(monkeypatch):
    pattern, run = "name is 7x9q5[01]", d.encode("name is 7x9q5")
    sampler, slots = started("lazy", pattern)
    calls, hints = d.spy_on_xgrammar(monkeypatch), sampler.hints(slots)
    assert len(run) > 5 and list(read(hints, 1))[-1] == tuple(run)
    assert [name for name, _ in calls].count("fill_next_token_bitmask") == 1
    assert not sampler.refine_hints(slots, d.make_tree(sampler, [d.chain(run[:3])]))
    assert not sampler.refine_hints(slots, d.make_tree(sampler, [d.chain(d.encode("#"))]))
    assert sampler.refine_hints(slots, d.make_tree(sampler, [d.chain(d.encode("n"))]))
    assert read(hints, 1)[()] == (run[0], d.allowed_after(pattern, []))


@ways
def test_a_large_batch_gets_true_hints_for_one_question_a_request(way, monkeypatch):
    sampler = d.started(way, *[d.greedy("person")] * 17, max_requests=17)
    script, slots, outputs = d.encode(TEXT), list(range(17)), {}
    for slot in slots:
        outputs[slot] = script[:slot]
        sampler.add_request(slot, d.PROMPT, d.greedy("person"), outputs[slot])
    d.step(sampler, slots, outputs, [[]] * 17, d.wanting(script))
    calls, hints = d.spy_on_xgrammar(monkeypatch), sampler.hints(d.ints(sampler, slots))
    names = [name for name, _ in calls]
    assert names.count("accept_token") == names.count("find_jump_forward_string") <= 17
    assert hints.sizes.max() > 3
    for slot in slots:
        check_true(hints, slot, "person", outputs[slot])


@ways
def test_prose_in_free_text_costs_no_question(way, monkeypatch):
    pattern, prose = '[^"]*" is red', d.encode("the name is")
    sampler, slots = started(way, pattern)
    d.step(sampler, [1], outputs := {}, [[]], d.wanting(prose))
    calls, hints = d.spy_on_xgrammar(monkeypatch), sampler.hints(slots)
    assert hints.sizes[1] == 0 and not calls
    path = (*prose[1:], *d.encode('"'))
    assert sampler.refine_hints(slots, d.make_tree(sampler, [d.chain(path)]))
    assert [name for name, _ in calls].count("fill_next_token_bitmask") == 2
    assert read(hints, 1)[path][0] == d.encode(" is red")[0]
    check_true(hints, 1, pattern, outputs[1])


def test_forced_text_that_spells_a_control_token_is_silent(capfd):
    sampler, slots = started("lazy", "name <eos> is")
    texts = {d.toy_tokenizer().decode(path) for path in read(sampler.hints(slots), 1)}
    assert "name <eos> is" in texts and capfd.readouterr() == ("", "")


@ways
def test_refining_ends_when_the_hints_are_full(way):
    sampler, slots = started(way, "letters")
    rng, alphabet = random.Random(0), sorted(d.allowed_after("letters", []) - {d.EOS})
    hints = sampler.hints(slots)
    added = [
        sampler.refine_hints(slots, d.make_tree(sampler, [d.chain(rng.choices(alphabet, k=7))]))
        for _ in range(15)
    ]
    assert added[0] and not added[-1] and hints.sizes[1] == hints.nodes.shape[1]


@ways
def test_hints_without_waiting_come_from_the_last_prepared_tree(way):
    sampler, slots = started(way)
    script, outputs = d.encode(TEXT), {1: []}
    hints, used = sampler.hints(slots, wait=False), 0
    assert hints.sizes[1] == 0
    while len(outputs[1]) < len(script):
        before = len(outputs[1])
        d.step(sampler, [1], outputs, [d.chain(script[before:][:2])], d.wanting(script))
        assert sampler.hints(slots, wait=False).lengths[1] == len(d.PROMPT) + before
        check_true(hints, 1, "person", outputs[1])
        used += read(hints, 1).get(tuple(outputs[1][before:]), [-1])[0] >= 0
    assert used >= 3


@pytest.mark.parametrize("way", d.WAYS[1:])
def test_hints_without_waiting_need_no_verify_and_no_copy(way, monkeypatch):
    sampler, slots = started(way, "1(a|b) is red")
    sampler.hints(slots, wait=False)
    sampler.prepare(slots, d.make_tree(sampler, [d.chain(d.encode("1"))]))
    monkeypatch.setattr(sampler._masks.matchers._download, "start", None)
    texts = {d.decode(path) for path in read(sampler.hints(slots, wait=False), 1)}
    assert {"1a is red", "1b is red"} < texts


@ways
def test_guesses_leave_out_tokens_that_begin_longer_ones(way):
    sampler, slots = started(way, "(colour|green) is")
    sampler.hints(slots, wait=False)
    sampler.prepare(slots)
    texts = {d.decode(path) for path in read(sampler.hints(slots, wait=False), 1)}
    assert texts == {"", "colour", "colour is", "green", "green is"}


@ways
def test_hints_name_the_same_masks_until_they_are_replaced(way):
    # The smallest table with room for these hints, churned by another request.
    sampler, slots = started(way, sampler_options={"mask_cache_bytes": 8 << 10, "max_nodes": 1})
    hints = sampler.hints(slots)
    before = read(hints, 1)
    sampler.add_request(0, d.PROMPT, dg.SamplingParams(grammar=d.grammar("person")))
    d.run_plain(sampler, 0, d.wanting(d.encode(TEXT)))
    assert sampler._masks.table.uploaded > len(hints.masks) and read(hints, 1) == before


@ways
def test_without_room_for_masks_hints_still_give_forced_tokens(way):
    sampler, slots = started(way, sampler_options={"mask_cache_bytes": 0})
    assert read(sampler.hints(slots), 1)[()] == (d.encode('{"name')[0], None)


@ways
@pytest.mark.parametrize("wait", [True, False])
def test_a_slots_hints_go_with_its_request(way, wait):
    sampler, slots = started(way)
    sampler.add_request(0, d.PROMPT, dg.SamplingParams(grammar=d.grammar("digits")))
    for _ in range(2):
        hints = sampler.hints(slots, wait=wait)
        d.step(sampler, [1], {}, [[]])
    assert hints.sizes[1] > 0
    sampler.add_request(1, d.PROMPT, dg.SamplingParams())
    assert hints.sizes[1] == 0
    assert sampler.hints(d.ints(sampler, [0, 1]), wait=wait).sizes[1] == 0
    assert not sampler._masks.table._pins.keys() - {hints.nodes[0, 0, 3].item()}


@ways
def test_hints_begin_where_reasoning_ends(way):
    marker = d.encode("!")
    sampler, slots = started(way, grammar_after=marker)
    hints = sampler.hints(slots)
    assert not sampler.refine_hints(slots, d.make_tree(sampler, [d.chain(d.encode("x"))]))
    assert sampler.refine_hints(slots, d.make_tree(sampler, [d.chain(marker)]))
    found = read(hints, 1)
    assert found[()] == (-1, None)
    forced, allowed = found[tuple(marker)]
    assert forced == d.encode('{"name')[0] and d.allowed_after("person", []) <= allowed


@ways
def test_forced_text_may_end_or_start_inside_a_character(way):
    sampler, slots = started(way, "accents")
    script, outputs = d.encode("cafè öü日本"), {1: []}
    for _ in script:
        check_true(sampler.hints(slots), 1, "accents", outputs[1])
        d.step(sampler, [1], outputs, [[]], d.wanting(script))
    assert outputs[1] == script


def test_a_stop_token_is_never_the_forced_one():
    sampler, slots = started("lazy", "colour", stop_token_ids=d.encode("colour"))
    forced, allowed = read(sampler.hints(slots), 1)[()]
    assert forced != d.encode("colour")[0] and (forced == -1 or forced in allowed)


def test_forced_text_gets_no_prefix_space():
    pieces = ["</s>", "▁", "\n", "a", "b", "c", "bc", "ab", "▁a"]
    merges = [("▁", "a"), ("b", "c"), ("a", "b")]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    info = xgrammar.TokenizerInfo(pieces, xgrammar.VocabType.BYTE_FALLBACK, stop_token_ids=0)
    grammar = dg.Grammar(xgrammar.GrammarCompiler(info).compile_regex("abc"))
    # Without a tokenizer that can encode, the longest token is the best guess.
    for given, expected in [(tokenizer, "a"), (info, "ab")]:
        sampler = dg.Sampler(len(pieces), 1, 4, given, "cpu")
        sampler.add_request(0, [1], dg.SamplingParams(grammar=grammar))
        assert pieces[sampler.hints(d.ints(sampler, [0])).nodes[0, 0, 2]] == expected


@ways
def test_each_way_of_hinting_saves_a_drafter_steps(way):
    script, steps = d.encode(TEXT), {}
    for mode in ("none", "ahead", "wait", "refine"):
        sampler, slots = started(way)
        drafter, output = dg.Drafter(d.VOCAB, 4, 256, 8, device=sampler.device), []
        drafter.add_request(1, d.PROMPT)
        steps[mode] = 0
        while len(output) <= len(script):
            hints = None if mode == "none" else sampler.hints(slots, wait=mode != "ahead")
            tree = drafter.propose(slots, hints=hints)
            while mode == "refine" and sampler.refine_hints(slots, tree):
                tree = drafter.propose(slots, hints=hints)
            nodes = zip(tree.tokens[0].tolist(), tree.parents[0].tolist(), strict=True)
            drafts = [list(nodes)[1 : tree.sizes[0]]]
            logits = d.tree_logits(sampler, d.wanting(script), [output], drafts)
            out = sampler.verify(slots, tree, logits)
            drafter.commit(slots, out.tokens, out.counts)
            output += d.emitted(out)[0]
            steps[mode] += 1
        assert output == [*script, d.EOS]
    assert max(steps["ahead"], steps["wait"], steps["refine"]) < 0.8 * steps["none"], steps


@ways
def test_forced_text_without_end_is_hinted_in_part(way):
    info = xgrammar.TokenizerInfo.from_huggingface(d.toy_tokenizer(), vocab_size=d.VOCAB)
    endless = dg.Grammar(xgrammar.GrammarCompiler(info).compile_grammar('root ::= "the " root'))
    sampler = d.make_sampler(way)
    sampler.add_request(1, d.PROMPT, dg.SamplingParams(grammar=endless))
    hints = sampler.hints(torch.tensor([1], device=sampler.device))
    assert d.toy_tokenizer().decode(max(read(hints, 1), key=len)).startswith("the the the")
