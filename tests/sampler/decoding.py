"""A toy tokenizer, model and drafter, and the decode loops that the Sampler's tests share."""

import json
import random
import string
import zlib
from contextlib import nullcontext
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
import xgrammar
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import draftgram as dg
from draftgram.sampler.masks.whole_trees import WholeTrees

VOCAB = 411
"""Wider than the tokenizer, and no multiple of 32."""
EOS = 0
PROMPT = [5, 6, 7]

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "colour": {"enum": ["red", "green", "grün"]},
        "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["name", "colour", "tags"],
}
GRAMMARS = {
    "person": PERSON,
    "digits": r"[0-9]{3,9}",
    "letters": r"[a-z ]*",
    "sentence": r"(the (red|green) name is [a-z]{1,4}\. ){2}",
    "accents": r"caf(é|è) [äöü]{2}日本",
}

WAYS = ["lazy", "eager", pytest.param("cuda", marks=pytest.mark.cuda)]
"""Masks on the accepted path; the CUDA logic on the CPU; CUDA."""


@cache
def toy_tokenizer():
    words = ["name", "colour", "tags", "red", "green", "the", "is", "café", "true", "false"]
    rng = random.Random(0)
    texts = [" ".join(rng.choices(words, k=9)) + "." for _ in range(40)]
    texts += [json.dumps({"name": w, "colour": "red", "tags": [True, False]}) for w in words] * 3
    texts += ["".join(rng.choices(string.digits + "abc ", k=30)) for _ in range(20)]
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=370, special_tokens=["<eos>"], initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>")


def encode(text):
    return toy_tokenizer().encode(text, add_special_tokens=False)


def decode(tokens):
    return toy_tokenizer().decode(tokens, skip_special_tokens=True)


@cache
def grammar(name):
    """One of GRAMMARS, or a regular expression. Built here, to spare the compiler's processes."""
    info = xgrammar.TokenizerInfo.from_huggingface(toy_tokenizer(), vocab_size=VOCAB)
    compiler, spec = xgrammar.GrammarCompiler(info, max_threads=1), GRAMMARS.get(name, name)
    if isinstance(spec, dict):
        compiled = compiler.compile_json_schema(spec, any_whitespace=False)
        return dg.Grammar(compiled, may_grow_slow=False)
    return dg.Grammar(compiler.compile_regex(spec), may_grow_slow=name in GRAMMARS)


def whole_trees_everywhere():
    return mock.patch("draftgram.sampler.sampler.choose_mask_source", return_value=WholeTrees)


def make_sampler(way, max_requests=4, max_nodes=8, **options):
    device = "cuda" if way == "cuda" else "cpu"
    with whole_trees_everywhere() if way == "eager" else nullcontext():
        return dg.Sampler(
            VOCAB, max_requests, max_nodes, toy_tokenizer(), device, seed=0, **options
        )


def greedy(name, **options):
    return dg.SamplingParams(temperature=0, grammar=grammar(name), **options)


def started(way, *params, **options):
    sampler = make_sampler(way, **options)
    for slot, each in enumerate(params):
        sampler.add_request(slot, PROMPT, each)
    return sampler


def letters(text):
    return [encode(character)[0] for character in text]


def ints(sampler, values):
    return torch.tensor(values, dtype=torch.int32, device=sampler.device)


def noise(output):
    """A model: its logits depend on all that it has generated."""
    seed = zlib.crc32(np.array(output, np.int32).tobytes())
    return np.random.default_rng(seed).normal(0, 2, VOCAB).astype(np.float32)


def wanting(script):
    """A model that prefers the script's token at each position, then the end token."""

    def model(output):
        logits = noise(output)
        logits[script[len(output)] if len(output) < len(script) else EOS] = 50
        return logits

    return model


def chain(tokens):
    return [(token, index) for index, token in enumerate(tokens)]


def make_tree(sampler, drafts, width=None):
    """`drafts` holds, for each row, the (token, parent) of the nodes after the root."""
    width = width or sampler.max_nodes
    rows = [[(0, -1), *nodes] + [(0, -1)] * (width - 1 - len(nodes)) for nodes in drafts]
    pairs = ints(sampler, rows).view(len(drafts), width, 2)
    sizes = ints(sampler, [1 + len(nodes) for nodes in drafts])
    return dg.DraftTree(pairs[..., 0], pairs[..., 1], None, sizes)


def random_drafts(rng, future, most):
    """A tree with part of the true future in it, among strays, twins and stop tokens."""
    nodes, on_path, depth = [], 0, 0
    for _ in range(rng.randint(0, most)):
        if depth < len(future) and rng.random() < 0.6:
            nodes.append((future[depth], on_path))
            on_path, depth = len(nodes), depth + 1
        else:
            token = rng.choice([EOS, rng.randrange(VOCAB), *future[:3]])
            nodes.append((token, rng.randint(0, len(nodes))))
    return nodes


def tree_logits(sampler, model, outputs, drafts):
    logits = np.zeros((len(drafts), sampler.max_nodes, VOCAB), np.float32)
    for row, (output, nodes) in enumerate(zip(outputs, drafts, strict=True)):
        paths = [list(output)]
        for token, parent in nodes:
            paths.append([*paths[parent], token])
        logits[row, : len(paths)] = [model(path) for path in paths]
    return torch.from_numpy(logits).to(sampler.device)


def emitted(out):
    return [row[:n] for row, n in zip(out.tokens.tolist(), out.counts.tolist(), strict=True)]


def step(sampler, slots, outputs, drafts, model=noise, prepare=True):
    """Verifies one tree a slot, extends `outputs` (by slot), and returns the statuses."""
    tensor, tree = ints(sampler, slots), make_tree(sampler, drafts)
    if prepare:
        sampler.prepare(tensor, tree)
    logits = tree_logits(sampler, model, [outputs.get(slot, []) for slot in slots], drafts)
    out = sampler.verify(tensor, tree, logits)
    for slot, tokens in zip(slots, emitted(out), strict=True):
        if tokens:
            outputs.setdefault(slot, []).extend(tokens)
    return out.status.tolist()


def run_plain(sampler, slot, model=noise, output=()):
    """Samples the slot's request to its end, a token at a time. Returns output and status."""
    output, slots, status = list(output), ints(sampler, [slot]), dg.Status.RUNNING
    while status == dg.Status.RUNNING:
        out = sampler.sample(slots, torch.from_numpy(model(output)).to(sampler.device)[None])
        output += emitted(out)[0]
        status = out.status.item()
    return output, status


def plain(way, params, model=noise):
    """The request, alone and without drafts."""
    sampler = make_sampler(way, 1, 1)
    sampler.add_request(0, PROMPT, params)
    return run_plain(sampler, 0, model)


def allowed_after(name, tokens):
    """What a fresh xgrammar matcher allows after the tokens."""
    matcher = xgrammar.GrammarMatcher(grammar(name).compiled)
    assert all(matcher.accept_token(token) for token in tokens)
    if matcher.is_terminated():
        return set()
    mask = xgrammar.allocate_token_bitmask(1, VOCAB)
    matcher.fill_next_token_bitmask(mask)
    return mask_tokens(mask[0])


def mask_tokens(mask):
    bits = np.unpackbits(mask.cpu().numpy().view(np.uint8), bitorder="little")
    return set(np.flatnonzero(bits[:VOCAB]).tolist())


def spy_on_xgrammar(monkeypatch):
    """Returns a list that receives (method name, arguments) for each call to any matcher."""
    calls = []
    for name in (
        *("__init__", "accept_token", "rollback", "reset", "fork"),
        *("fill_next_token_bitmask", "traverse_draft_tree", "find_jump_forward_string"),
    ):
        method = getattr(xgrammar.GrammarMatcher, name)

        def spy(self, *args, _name=name, _method=method, **options):
            calls.append((_name, args))
            return _method(self, *args, **options)

        monkeypatch.setattr(xgrammar.GrammarMatcher, name, spy)
    return calls
