"""Small decode loops with every kind of request, and graphs of their steps."""

import draftgram as dg
from perf.gpu.decode_loop import DecodeLoop

VOCAB = 4111
PARAMS = [
    dg.SamplingParams(temperature=0),
    dg.SamplingParams(seed=1, logprobs=3),
    dg.SamplingParams(temperature=0.8, top_k=50, top_p=0.9, seed=2),
    dg.SamplingParams(min_p=0.05, repetition_penalty=1.1, frequency_penalty=0.1, seed=3),
    dg.SamplingParams(top_p=0.5, logit_bias={7: 3.0}, max_tokens=9, seed=4),
]
GRAMMARS = (None, "person", "letters")


def mixed_loop(device):
    loop = DecodeLoop(device, VOCAB, len(PARAMS), nodes=8, history_bytes=1 << 20)
    for slot, prompt in enumerate(loop.texts(len(PARAMS), 40)):
        loop.admit(slot, prompt, PARAMS[slot])
    return loop


def grammar_loop(device):
    """Slot 0 is free of the grammar that the others follow."""
    from tests.sampler import decoding  # Needs xgrammar, which the other tests can do without.

    tokenizer = decoding.toy_tokenizer()
    loop = DecodeLoop(
        device, decoding.VOCAB, 3, nodes=8, tokenizer=tokenizer, history_bytes=1 << 20
    )
    for slot, name in enumerate(GRAMMARS):
        params = dg.SamplingParams(grammar=name and decoding.grammar(name), seed=slot)
        loop.admit(slot, decoding.PROMPT, params)
    return loop


def snapshot(tree, out):
    parts = tree.tokens, tree.parents, tree.probs, out.tokens, out.counts, out.nodes, out.status
    return [part.tolist() for part in parts]
