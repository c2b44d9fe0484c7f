"""Drives a drafter with lists."""

import numpy as np
import torch

import draftgram as dg

VOCAB = 1111


def small_drafter(device, **options):
    sizes = {"max_requests": 4, "max_context": 512, "history_bytes": 1 << 20}
    return dg.Drafter(VOCAB, device=device, **sizes | options)


def unique_text(length, seed=0):
    return np.random.default_rng(seed).permutation(VOCAB)[:length].tolist()


def natural_text(rng, length, alphabet=40):
    """Skewed tokens, with copies of earlier stretches, some of them changed in one place."""
    text = []
    while len(text) < length:
        start = int(rng.integers(len(text) + 1))
        text += text[start : start + int(rng.integers(40))] if rng.random() < 0.4 else []
        text += (rng.zipf(1.4, size=rng.integers(1, 6)) % alphabet).tolist()
    return text[:length]


def ints(drafter, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=drafter.device)


def commit(drafter, rows, **options):
    """`rows` maps a slot to its new tokens."""
    width = max(map(len, rows.values()))
    tokens = [[*row, *[0] * (width - len(row))] for row in rows.values()]
    counts = [len(row) for row in rows.values()]
    slots = ints(drafter, list(rows))
    drafter.commit(slots, ints(drafter, tokens), ints(drafter, counts), **options)


def propose(drafter, slots, **options):
    """Each row's (token, parent, probability) list, without the padding."""
    tree = drafter.propose(ints(drafter, slots), **options)
    rows = zip(tree.tokens.tolist(), tree.parents.tolist(), tree.probs.tolist(), strict=True)
    nodes = [list(zip(*row, strict=True)) for row in rows]
    return [row[:size] for row, size in zip(nodes, tree.sizes.tolist(), strict=True)]


def drafted(drafter, slot):
    return {token for token, _, _ in propose(drafter, [slot])[0][1:]}


def best_path(drafter, slot, **options):
    (nodes,) = propose(drafter, [slot], **options)
    path, last = [], 0
    for node, (token, parent, _) in enumerate(nodes):
        if parent == last:
            path.append(token)
            last = node
    return path


def respond(drafter, response, **options):
    """Lets a request that is then finished generate `response`."""
    drafter.add_request(3, [0], **options)
    commit(drafter, {3: response})
    drafter.finish_request(3)
