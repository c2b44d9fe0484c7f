"""The trie of kernels/csrc/common/trie_format.cuh, built the obvious way."""

from collections import Counter, defaultdict

ORDERS = (0, 1, 2, 3, 4, 8, 16)
BOUNDARY = -1
MAX_COUNT = 4095


def text_of(documents):
    text = [BOUNDARY]
    for document in filter(len, documents):
        text += [*document, BOUNDARY]
    return text


def edge_key(text, end, level):
    key = 0
    for back in range(ORDERS[level] + 1, ORDERS[level + 1] + 1):
        key = key * 0x9E3779B1 + text[end - back]
    key = (key + 1) % 2**32
    key = (key ^ key >> 16) * 0x85EBCA6B % 2**32
    key = (key ^ key >> 13) * 0xC2B2AE35 % 2**32
    return key ^ key >> 16


def build(text, vocab_size, version=2):
    """Returns nodes, edges and successors as lists of int32 values. Nodes come breadth first."""
    nodes, edges, successors = [], [], []
    queue = [(0, [p for p, token in enumerate(text) if 0 <= token < vocab_size])]
    for level, positions in queue:
        nodes.append([len(edges), len(successors), len(positions)])
        counts = Counter(text[p] for p in positions)
        for token in sorted(counts, key=lambda token: (-counts[token], token))[:8]:
            count = counts[token]
            if len(positions) > MAX_COUNT:
                count = max(1, count * MAX_COUNT // len(positions))
            successors.append(_signed(token | count << 20))
        if level + 1 == len(ORDERS):
            if version > 1 and len(counts) == 1:
                nodes[-1][2] = ~positions[0]
            continue
        groups = defaultdict(list)
        for p in positions:
            if BOUNDARY not in text[max(0, p - ORDERS[level + 1]) : p]:
                groups[edge_key(text, p, level)].append(p)
        for key, group in sorted(groups.items()):
            edges.append([_signed(key), ~group[0] if len(group) == 1 else len(queue)])
            if len(group) > 1:
                queue.append((level + 1, group))
    return [*nodes, [len(edges), len(successors), 0]], edges, successors


def _signed(word):
    return word - (word >> 31 << 32)
