"""Short runs that reach every CUDA kernel. All builds must yield exactly the same results."""

import tempfile
from unittest import mock

import numpy as np
import torch

import draftgram as dg
from draftgram.kernels.hints import JUMP
from draftgram.kernels.masks.grammar_feed import ROOT_ONLY, GrammarFeed
from tests.reference import trie_build as reference

VOCAB = 989


class Run:
    """A small drafter, driven with lists."""

    def __init__(self, device, **options):
        sizes = {"max_requests": 4, "max_context": 256, "max_nodes": 5, "max_corpora": 4}
        self.drafter = dg.Drafter(VOCAB, device=device, history_bytes=1 << 15, **sizes | options)
        self.rng = np.random.default_rng(0)

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.drafter.device)

    def text(self, length, alphabet=VOCAB):
        return self.rng.integers(alphabet, size=length).tolist()

    def propose(self, slots, **options):
        tree = self.drafter.propose(self.tensor(slots), **options)
        parts = tree.tokens, tree.parents, tree.probs, tree.sizes, self.drafter.row_status
        return [part.tolist() for part in parts]

    def commit(self, slots, tokens, counts=None):
        counts = [len(row) for row in tokens] if counts is None else counts
        # Wide and strided, as an engine's may be.
        columns = self.tensor(tokens, torch.int64).T.contiguous()
        self.drafter.commit(self.tensor(slots, torch.int64), columns.T, self.tensor(counts))
        statuses = self.drafter.row_status.tolist(), self.drafter.status.tolist()
        return {"statuses": statuses, "stats": self.drafter.stats()}


def flawed_repeats(rng, length, period):
    """Matches of every length abound in it."""
    text = np.resize(rng.integers(5, size=period), length)
    return np.where(rng.random(length) < 0.03, 5, text).tolist()


def version_1_indexes():
    """Within it, corpora are built as files of version 1 hold them."""

    def build_arrays(text, vocab_size, _):
        nodes, edges, successors = reference.build(text.tolist(), vocab_size, version=1)
        return tuple(np.array(array, np.int32) for array in (nodes, edges, successors))

    return mock.patch("draftgram.corpus.index.trie_build.build_arrays", build_arrays)


def every_source(device):
    run = Run(device)
    drafter, own, answer, quoted = run.drafter, run.text(30), run.text(40), run.text(30)
    drafter.corpora.add("quoted", [quoted, quoted[:20], run.text(3000)])
    drafter.corpora.add("repetitive", [run.text(2000, alphabet=4)])
    drafter.add_request(3, run.text(5))
    yield run.commit([3], [answer])
    drafter.add_request(0, [*own, VOCAB + 7, 2**40, *own[:10]], namespace="apart")
    drafter.add_request(1, answer[:10], corpora=[])
    drafter.add_request(2, quoted[:10], history=False)
    drafter.add_request(3, run.text(20, alphabet=4), corpora=["repetitive", "absent"])
    yield run.propose([3, 0, 2, 1])
    yield run.commit([0, 1, 2], [own[10:12], answer[10:12], quoted[10:12]])
    drafter.corpora.remove("quoted")
    drafter.corpora.add("tiny", [[5]])
    yield run.propose([2, 3])


def long_and_short_contexts(device):
    # An odd limit, so that rows start at every alignment.
    run = Run(device, max_context=9001, max_nodes=4, chain=True)
    drafter, far = run.drafter, run.text(50)
    drafter.add_request(0, [7])
    drafter.add_request(1, far + run.text(8000, alphabet=50) + far[:40])
    drafter.add_request(3, [7] * 9000)
    yield run.propose([0, 1, 3])
    yield run.commit([1, 3], [far[40:42], [7, 7]], [2, 1])
    yield run.commit([3], [[8, 9]])
    assert drafter.status[3] == dg.Status.CONTEXT_FULL
    yield run.propose([3, 1], width=2)


def repetitive_contexts(device):
    """Longer than a block scans at once, and at every alignment."""
    run = Run(device, max_context=26001, max_nodes=3, chain=True)
    texts = [
        flawed_repeats(run.rng, 25000 + slot, period) for slot, period in enumerate((1, 7, 128, 3))
    ]
    for slot, text in enumerate(texts):
        run.drafter.add_request(slot, text[:-9], prediction=text[:200])
    yield run.propose([0, 1, 2, 3])
    yield run.commit([0, 1, 2, 3], [text[-9:] for text in texts])
    yield run.propose([0, 1, 2, 3])


def pools_of_every_size(device):
    """Each size shares out a warp's lanes in its own way. Nodes have many more edges than lanes."""
    run = Run(device, max_requests=5, max_nodes=10, max_corpora=5, chain=True)
    texts = [[token for other in run.text(400) for token in (3, other)] for _ in range(5)]
    with version_1_indexes():  # Their repeated text takes walks to guess.
        run.drafter.corpora.add("0", [texts[0]] * 2)
    for number in range(1, 5):
        run.drafter.corpora.add(str(number), [texts[number]] * (2 - number % 2))
    for slot, text in enumerate(texts):
        names = [str(number) for number in range(slot + 1)]
        run.drafter.add_request(slot, text[100 : 120 + slot], corpora=names, history=False)
    yield run.propose(list(range(5)))


def grammar_hints(device):
    run = Run(device)
    for slot in range(3):
        run.drafter.add_request(slot, run.text(20, alphabet=8))
    masks = torch.zeros(3, -(-VOCAB // 32), dtype=torch.int32, device=device)
    masks[1, 0] = 0b1010
    masks[2, 900 // 32] = 1 << 900 % 32
    forced = [[0, -1, 900, 2], [900, 0, 901, -1], [901, 1, -1, 1]]
    nothing_allowed = [[0, -1, -1, 0]] * 3
    nonsense = [[-5, 2, VOCAB, 3], [2**31 - 1, 7, -9, -9], [0, 0, 0, 0]]
    nodes = run.tensor([forced, nothing_allowed, nonsense, nonsense])
    hints = dg.GrammarHints(run.tensor([20] * 4), run.tensor([3, 1, 999, 0]), nodes, masks)
    yield run.propose([0, 1, 2], hints=hints)
    yield run.commit([0], [[900]])
    yield run.propose([0], hints=hints)
    looping = [[0, -1, 901, -1], [JUMP, 0, 0, 1], [JUMP, 0, 3, 2]]
    astray = [[0, -1, -1, -1], [JUMP, 0, 2**31 - 1, 1], [JUMP, 0, 0, 2**30]]
    nodes = run.tensor([looping, looping, astray, astray])
    hints = dg.GrammarHints(run.tensor([20] * 4), run.tensor([3] * 4), nodes, masks)
    yield run.commit([1, 2], [[1, 3], [3, 1]])
    yield run.propose([0, 1, 2], hints=hints)


def sizes_and_budgets(device):
    run = Run(device, max_nodes=64)
    for slot in range(3):
        run.drafter.add_request(slot, run.text(60, alphabet=6 * slot + 3))
    yield run.propose([2, 0, 1], sizes=run.tensor([2**30, 1, -4]), budget=20)
    yield run.propose([1, -1, 0], width=3, budget=0)
    yield run.propose([0, 1], width=4, cost=dg.CostCurve([1, 4, 8], [1.0, 1.1, 3.0]))
    yield run.propose([], budget=5)


def bad_rows(device):
    run = Run(device, max_requests=8, max_nodes=3)
    for slot in range(5):
        run.drafter.add_request(slot, run.text(9, alphabet=3))
    run.drafter.finish_request(4)
    yield run.propose([0, -1, 0, 8, -2, 4, 7, -1], budget=4)
    yield run.commit([0, 0, 2**40, -1, 4], [[1, 2]] * 5, [1, 2, 2, 2, 2])
    yield run.commit([0, 1, 2, 3], [[1, VOCAB], [1, 2], [1, 2], [-1, 2]], [2, 3, -1, 0])
    yield run.propose([0])


def history_overflow(device):
    """More rows and more tokens than a block takes at once, and than the history holds."""
    run = Run(device, max_requests=260, max_context=16, max_nodes=3)
    slots = list(range(260))
    for slot in slots:
        run.drafter.add_request(slot, run.text(3, alphabet=9), namespace=str(slot % 2))
    yield run.commit(slots, [run.text(2, alphabet=9) for _ in slots])
    yield run.propose([0, 259])


def an_engines_token_buffer(device):
    buffer = (torch.arange(4 * 41, dtype=torch.int32, device=device) % 7).view(4, 41)
    run = Run(device, max_context=40, max_nodes=3, token_buffer=buffer)
    run.drafter.attach_request(1, 20, 10)
    run.drafter.attach_request(3, 39)
    yield run.propose([1, 3])
    run.drafter.commit(run.tensor([1, 3]), None, run.tensor([3, 5]))
    yield run.propose([1, 3])


def recycled_guesses(device):
    run = Run(device, max_nodes=24)
    for slot in range(3):
        run.drafter.add_request(slot, run.text(1 + 9 * slot, alphabet=5))
    slots = [2, -1, 0, 1]
    tree = run.drafter.propose(run.tensor(slots))
    tree.parents[3, 2:5] = run.tensor([9, -7, 2**30])
    yield run.commit(slots, [run.text(3, alphabet=5) for _ in slots])
    guesses = run.tensor(run.rng.integers(-1, 7, size=(4, 24, 3)))
    run.drafter.recycle(tree, guesses)
    run.drafter.recycle(tree, guesses, run.tensor([[[0.7, np.nan, 9]] * 24] * 4, torch.float32))
    run.drafter.add_request(3, [500, 501, 502, 500])
    run.drafter.recycle_prompt(3, run.tensor([[600, 601]] * 9), start=1)
    yield run.propose([3, 2], width=4)
    yield run.commit([3], [[600, 5]])


def merged_trees(device):
    run = Run(device, max_nodes=6)
    for slot in range(4):
        run.drafter.add_request(slot, [*run.text(20, alphabet=8), 7])
    tokens = run.tensor([[7, 900, 901, 900, 3]] * 3 + [[7, 900, VOCAB, 0, 0]], torch.int64)
    parents = run.tensor([[-1, 0, 1, 0, 0], [-1, 0, 2, 0, 0], [-1, 0, 1, 2, 3], [-1, 0, 1, 2, 3]])
    probs = run.tensor([[1, 0.9, 0.8, 0.05, 0]] * 4, torch.float32)
    for chances, sizes in ((None, [5, 2, 6, 2]), (probs, [5, 5, 0, 5])):
        tree = dg.DraftTree(tokens, parents, chances, run.tensor(sizes))
        yield run.propose([0, 1, 2, 3], merge=tree)
    yield run.commit([0], [[900, 901, 5]])
    yield run.commit([0], [[1]])
    yield run.propose([0], width=2)


def kept_chains(device):
    for chain in (False, True):
        run = Run(device, max_nodes=12, max_context=30, chain=chain)
        for slot in range(4):
            run.drafter.add_request(slot, [*run.text(20 + 3 * slot, alphabet=4), 7])
        yield run.commit([3], [[7]])  # Its context is now full.
        tokens = run.tensor([[7, *run.text(9, alphabet=4)] for _ in range(4)])
        parents = run.tensor([list(range(-1, 9))] * 4)
        probs = run.tensor([[0.5**depth for depth in range(10)]] * 4, torch.float32)
        keep = run.tensor([True, False, True, True], torch.bool)
        for chances, budget in ((None, None), (probs, 24)):
            tree = dg.DraftTree(tokens, parents, chances, run.tensor([10, 8, 3, 5]))
            yield run.propose([0, 1, 2, 3], merge=tree, keep_merged=keep, budget=budget)
        yield run.commit([0, 1, 2, 3], tokens[:, 1:3].tolist())


def predictions(device):
    run = Run(device, max_nodes=4, max_prediction=101, chain=True)
    text = run.text(101)
    run.drafter.add_request(1, run.text(9), prediction=text)
    run.drafter.add_request(2, run.text(9), text[:50] + text[70:99], prediction=text)
    for answer in ([*text[:3], 0], text[5:9]):
        yield run.propose([1, 2])
        yield run.commit([1, 2], [answer, text[97:]])
    run.drafter.finish_request(2)
    yield run.propose([1])


def many_corpora(device):
    run = Run(device, max_nodes=12, max_corpora=11)
    texts = [run.text(60) for _ in range(11)]
    for number, text in enumerate(texts):
        run.drafter.corpora.add(str(number), [text] * (1 + number % 2))
    run.drafter.add_request(0, texts[9][:20])
    run.drafter.add_request(1, texts[10][:3])
    yield run.propose([0, 1])
    yield run.commit([0, 1], [texts[9][20:24], texts[10][3:7]])


def a_saved_history(device):
    run = Run(device, max_nodes=2)
    answer = run.text(30)
    run.drafter.add_request(0, [1])
    yield run.propose([0])
    yield run.commit([0], [answer])
    with tempfile.TemporaryDirectory() as folder:
        yield run.drafter.history.save(f"{folder}/history")
        run.drafter.history.clear()
        yield run.drafter.history.load(f"{folder}/history")
    run.drafter.add_request(1, answer[:9])
    yield run.propose([1])


def a_history_store(device):
    """More tokens than a block lists at once."""
    with tempfile.TemporaryDirectory() as folder:
        run = Run(device, max_context=1024, max_nodes=2, history_store=f"{folder}/store")
        answer = run.text(400, alphabet=30)
        with run.drafter:
            run.drafter.add_request(0, [1])
            yield run.commit([0], [answer])
            run.drafter.history.synchronize()
        run = Run(device, max_nodes=2, history_store=f"{folder}/store")
        with run.drafter:
            run.drafter.history.synchronize()
            run.drafter.add_request(1, answer[380:390])
            yield run.propose([1]), run.drafter.history.sets.tolist()


def grammar_feed(device):
    def tensor(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    feed = GrammarFeed(VOCAB, tensor([[0, 1, 2], [0, ROOT_ONLY, 0], *[[0, 0, 0]] * 3]))
    slots, tokens = tensor([1, -1, 0, 9, 4]), tensor([[3, 4, 5], [6, VOCAB, -1]] * 3)[:5]
    tree = dg.DraftTree(tokens, tensor([[-1, 0, 7]] * 5), None, tensor([3, 0, 2, 3, 99]))
    for counts in ([2, 0, 3, 1, -1], [2, 0, 99, 0, 1]):
        feed.log_accepted(slots, tokens, tensor(counts))
        feed.pack(slots, tree)
        yield feed.log.tolist(), feed.entries.tolist(), feed.cut(slots, tree).sizes.tolist()


SCENARIOS = [
    every_source,
    long_and_short_contexts,
    repetitive_contexts,
    pools_of_every_size,
    grammar_hints,
    sizes_and_budgets,
    bad_rows,
    history_overflow,
    an_engines_token_buffer,
    recycled_guesses,
    merged_trees,
    kept_chains,
    predictions,
    many_corpora,
    a_saved_history,
    a_history_store,
    grammar_feed,
]
