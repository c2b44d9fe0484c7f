"""The kernels against the plain Python of tests/reference, bit for bit."""

import contextlib

import numpy as np
import pytest
import torch

import draftgram as dg
from draftgram.corpus.history import namespace_salt
from draftgram.corpus.store.table import Counter
from draftgram.kernels.drafting.state import TUNING, download
from draftgram.kernels.hints import JUMP
from tests.drafter.tools import VOCAB, commit, ints, natural_text, propose, small_drafter
from tests.gpu.scenarios import flawed_repeats, version_1_indexes
from tests.reference import drafter as reference
from tests.reference import rounds
from tests.reference.history import History, Recycled
from tests.reference.scorer import Hint
from tests.reference.sources import Corpus, Cursor


class Twin:
    """A drafter and its reference, told the same. Below 8, no slots share a training sample."""

    def __init__(self, device, **options):
        self.drafter = small_drafter(device, history_bytes=1 << 15, **options)
        self.network = self.drafter._network
        self.weights = self.network.weights.cpu().numpy().astype(np.int64)
        self.priors, self.energies = self.weights.copy(), self.network.energies.cpu().numpy().copy()
        self.history = History(len(self.drafter.history.sets))
        self.recycled = Recycled(self.drafter._state.recycled.shape[1])
        self.corpora, self.requests, self.trees = {}, {}, {}
        self.tick, self.backlog, self.has_proposed = 0, ({}, [], []), False

    def add_corpus(self, name, documents, version=2):
        with version_1_indexes() if version == 1 else contextlib.nullcontext():
            self.drafter.corpora.add(name, documents)
            self.drafter.sync()
        self.corpora[name] = Corpus(documents, VOCAB, version)

    def add_request(self, slot, prompt, corpora=None, namespace="", history=True, prediction=()):
        self.drafter.add_request(
            slot,
            prompt,
            corpora=corpora,
            namespace=namespace,
            history=history,
            prediction=prediction,
        )
        visible = [c for name, c in self.corpora.items() if corpora is None or name in corpora]
        salt = namespace_salt(namespace) if history else 0
        cursors = [Cursor(0, 0, 0), Cursor(0, len(prompt), 0)]
        self.requests[slot] = rounds.Request(
            list(prompt), len(prompt), salt, visible, list(prediction), cursors
        )
        self.has_proposed = False

    def check_propose(self, slots, told=None, **options):
        """`told` has the reference's form of the `hints` or the `merge` among the options."""
        tuning = download(self.drafter._state.tuning, TUNING)[()]
        known = VOCAB, (self.weights + 128) >> 8, self.history, self.recycled
        for slot, nodes in zip(slots, propose(self.drafter, slots, **options), strict=True):
            step = rounds.Step(
                self.requests[slot],
                *known,
                tuning["discount"],
                tuning["merged_trust"],
                **told or {},
            )
            tree = self.trees[slot] = rounds.propose(
                step, self.drafter.max_nodes, self.drafter.chain
            )
            paths = [node.path for node in tree]
            assert nodes[1:] == [(n.path[-1], paths.index(n.path[:-1]), n.prob) for n in tree[1:]]
        self.has_proposed = True

    def check_commit(self, rows):
        commit(self.drafter, rows)
        gradients, trials, additions = {}, [], []
        for slot, tokens in rows.items():
            request = self.requests[slot]
            if tokens and (tree := self.trees.pop(slot, None)):
                for node in (n for n in tree if n.scoring and n.path == tokens[:-1][: len(n.path)]):
                    seed = ((self.tick * 8 + slot) * 64 + len(node.path)) * 64
                    reference.add_gradients(gradients, node.scoring, tokens[len(node.path)], seed)
                root = tree[0].scoring
                for corpus, levels in zip(root.step.pool.corpora, root.levels, strict=True):
                    trials.append((corpus, tokens[0] in levels[-1].counts))
                pace = 256 * min(len(tokens), 8)
                request.pace = (3 * request.pace + pace) // 4 if request.pace else pace
            for token in tokens:
                additions.append((request.salt, request.context[-18:], token))
                request.context.append(token)
        self._launch((gradients, trials, additions))
        if not self.has_proposed or max(map(len, rows.values())) > 110:
            self._launch(({}, [], []))
        self.has_proposed = False

        assert np.array_equal(self.network.weights.cpu(), self.weights)
        assert np.array_equal(self.network.energies.cpu(), self.energies)
        sets = self.drafter.history.sets.cpu().numpy().view(np.uint32)
        assert np.array_equal(sets, self.history.words())
        counters = self.drafter._state.fields["corpora"]["counters"]
        trials = counters[: len(self.corpora), Counter.TRIALS :].tolist()
        assert trials == [[corpus.trials, corpus.hits] for corpus in self.corpora.values()]

    def _launch(self, backlog):
        (gradients, trials, additions), self.backlog = self.backlog, backlog
        reference.adapt(self.weights, self.priors, self.energies, gradients)
        self.history.remember(additions)
        for corpus, hit in trials:
            corpus.trials, corpus.hits = corpus.trials + 1, corpus.hits + hit
        self.tick += 1


@pytest.mark.parametrize(
    ("seed", "nodes", "chain", "corpora"),
    [(0, 16, False, 0), (1, 7, False, 2), (2, 9, True, 1), (3, 5, False, 11), (4, 64, False, 1)],
)
def test_trees_weights_and_history_equal_the_reference(device, seed, nodes, chain, corpora):
    rng = np.random.default_rng(seed)
    twin = Twin(device, max_nodes=nodes, chain=chain)
    language = natural_text(rng, 3000)

    def passage(length):
        start = int(rng.integers(len(language) - length))
        return language[start : start + length]

    for number in range(corpora):
        foreign = [token + 500 for token in passage(200)]
        twin.add_corpus(
            str(number), [foreign, passage(20)] if number % 2 else [passage(300), passage(9)]
        )
    twin.add_request(0, passage(1))
    twin.add_request(1, [*passage(40), VOCAB + 5, *passage(300)], corpora=["1", "2"])
    answers = {slot: passage(400) for slot in range(4)}
    edited = [token for i, token in enumerate(answers[2]) if i % 19 > 1]
    twin.add_request(2, passage(33), namespace="other", prediction=[*edited[:30], 7, *edited[30:]])
    twin.add_request(3, passage(90), history=False)
    responses = {slot: iter(answer) for slot, answer in answers.items()}
    for step in range(12):
        slots = rng.permutation(4).tolist()
        if step % 4 < 2:
            twin.check_propose(slots[: 1 if nodes == 64 else 4])
        twin.check_commit({s: [next(responses[s]) for _ in range(rng.integers(9))] for s in slots})


def test_a_context_beyond_the_near_window_equals_the_reference(device):
    rng = np.random.default_rng(5)
    twin = Twin(device, max_context=6001, max_nodes=8)
    text = natural_text(rng, 5500, alphabet=300)
    twin.add_request(1, text + text[100:120])
    twin.add_request(2, text[:4101] + text[:3])
    twin.check_propose([1, 2])
    twin.check_commit({1: text[120:123]})
    twin.check_propose([1])


@pytest.mark.parametrize("period", [1, 7, 128])
def test_text_that_repeats_with_flaws_equals_the_reference(device, period):
    """The searches pass over most of its matches, and must still find the best."""
    rng = np.random.default_rng(period)
    twin = Twin(device, max_context=6001, max_nodes=4)
    text = flawed_repeats(rng, 5600, period)
    twin.add_request(1, text[:5500], prediction=text[3000:3200])
    for start in range(5500, 5600, 20):
        twin.check_propose([1])
        twin.check_commit({1: text[start : start + 20]})


@pytest.mark.parametrize("version", [1, 2])
def test_text_that_a_corpus_holds_twice_is_drafted_whole_as_in_the_reference(device, version):
    text = np.random.default_rng(4).integers(30, size=300).tolist()
    twin = Twin(device, max_nodes=17, chain=True)
    twin.add_corpus("twice", [text, text], version)
    twin.add_request(0, text[100:120], history=False)
    twin.check_propose([0])
    assert twin.trees[0][-1].path == text[120:136]


def test_counts_too_large_for_their_fields_equal_the_reference(device):
    twin = Twin(device, max_context=4000, max_nodes=4)
    twin.add_corpus("large", [[1, 1, 1, 2] * 1500])
    twin.add_request(0, [1] * 300)
    twin.check_commit({0: [1, 1, 1, 1, 1, 1, 1, 2] * 300})
    twin.check_propose([0])


@pytest.mark.parametrize("has_probs", [False, True])
def test_recycled_guesses_equal_the_reference(device, has_probs):
    rng = np.random.default_rng(7)
    twin = Twin(device, max_nodes=12)
    twin.add_request(0, natural_text(rng, 60, alphabet=4))
    twin.add_request(1, [2], namespace="other")
    twin.add_request(2, [3, 1], history=False)

    def guess(*shape):
        guesses = rng.random((*shape, 20)).argsort()[..., :8] - 1
        probs = np.sort(rng.dirichlet([0.3] * 8, shape).astype(np.float32))[..., ::-1].tolist()
        given = ints(twin.drafter, probs, torch.float32) if has_probs else None
        return guesses.tolist(), probs, (ints(twin.drafter, guesses), given)

    guesses, probs, tensors = guess(50)
    twin.drafter.recycle_prompt(0, *tensors, start=4)
    request = twin.requests[0]
    places = [
        (i, request.salt, request.context[: 5 + i], guesses[i], has_probs and probs[i])
        for i in range(50)
    ]
    for _ in range(4):
        twin.recycled.recycle([place for place in places if place[3][0] >= 0])
        twin.check_propose([0, 1, 2])
        tree = twin.drafter.propose(ints(twin.drafter, [0, 1, 2]))
        guesses, probs, tensors = guess(3, 12)
        places = [
            ((-i, row), r.salt, r.context + node.path, guesses[row][i], has_probs and probs[row][i])
            for row, r in twin.requests.items()
            for i, node in enumerate(twin.trees[row])
        ]
        twin.check_commit({row: [*tree.tokens[row, 1:2].tolist(), 1] for row in range(3)})
        twin.drafter.recycle(tree, *tensors)


@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("probs", [None, [1, 0.3, 0.6, 0.55, 0.1, 0.05, 0.3]])
def test_merged_trees_equal_the_reference(device, chain, probs):
    rng = np.random.default_rng(8)
    twin = Twin(device, max_nodes=9, chain=chain)
    twin.add_request(0, natural_text(rng, 80, alphabet=8))
    parents = [-1, 0, 0, 2, 1, 0, 3]
    for _ in range(30):
        tokens = [twin.requests[0].context[-1], *rng.integers(9, size=6).tolist()]
        chances = probs and ints(twin.drafter, [probs], torch.float32)
        parts = (ints(twin.drafter, [part]) for part in (tokens, parents))
        tree = dg.DraftTree(*parts, chances, ints(twin.drafter, [7]))
        twin.check_propose([0], {"merged": (tokens, parents, probs)}, merge=tree)
        twin.check_commit({0: natural_text(rng, 2, alphabet=8)})


@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("has_probs", [False, True])
def test_deep_chains_equal_the_reference_merged_or_kept(device, chain, is_kept, has_probs):
    rng = np.random.default_rng(9)
    twin = Twin(device, max_nodes=13, chain=chain)
    twin.add_request(0, natural_text(rng, 120, alphabet=6))
    for _ in range(12):
        size = int(rng.integers(1, 15))
        tokens = [twin.requests[0].context[-1], *natural_text(rng, size - 1, alphabet=6)]
        parents = list(range(-1, size - 1))
        probs = [1, *rng.uniform(0.3, 1, size - 1).cumprod().tolist()] if has_probs else None
        chances = probs and ints(twin.drafter, [probs], torch.float32)
        parts = (ints(twin.drafter, [part]) for part in (tokens, parents))
        tree = dg.DraftTree(*parts, chances, ints(twin.drafter, [size]))
        told = {"merged": (tokens, parents, probs), "is_kept": is_kept}
        twin.check_propose([0], told, merge=tree, keep_merged=is_kept)
        twin.check_commit({0: [*tokens[1:3], int(rng.integers(6))]})


def test_hints_equal_the_reference(device):
    twin = Twin(device, max_nodes=12)
    twin.add_request(0, natural_text(np.random.default_rng(6), 80, alphabet=8))
    twin.check_commit({0: [3]})
    masks = torch.zeros(2, -(-VOCAB // 32), dtype=torch.int32, device=device)
    masks[:, 0] = ints(twin.drafter, [0b10000110, 0b101])
    nodes = [[0, -1, 3, -1], [3, 0, 900, -1], [900, 1, 7, 0], [7, 2, -1, 1]]
    tensors = [80] * 4, [4, 0, 0, 0], [nodes] * 4
    hints = dg.GrammarHints(*(ints(twin.drafter, values) for values in tensors), masks)
    paths = {(): Hint(900), (900,): Hint(7, {1, 2, 7}), (900, 7): Hint(None, {0, 2})}
    twin.check_propose([0], {"hints": paths}, hints=hints)


@pytest.mark.parametrize(
    ("committed", "forced"),
    [([3], 900), ([1], 901), ([2, 1, 1, 7], 902), ([2, 4], None), ([7], None), ([1] * 129, None)],
    ids=["child first", "jump", "loop", "outside the mask", "bad target", "too old"],
)
def test_jumps_lead_through_the_hints_as_in_the_reference(device, committed, forced):
    twin = Twin(device, max_nodes=4)
    twin.add_request(0, [9] * 5 + committed)
    masks = torch.zeros(2, -(-VOCAB // 32), dtype=torch.int32, device=device)
    masks[:, 0] = ints(twin.drafter, [0b1110, 0b10000000])
    nodes = [[0, -1, -1, -1], [JUMP, 0, 3, 0], [3, 0, 900, -1], [50, 0, 901, -1]]
    nodes += [[JUMP, 3, 3, 0], [7, 3, 902, -1], [JUMP, 0, 99, 1], [JUMP, 3, 2, 5]]
    tensors = [5] * 4, [len(nodes), 0, 0, 0], [nodes] * 4
    hints = dg.GrammarHints(*(ints(twin.drafter, values) for values in tensors), masks)
    paths = {} if forced is None else {(): Hint(forced)}
    if forced == 901:  # The draft can loop there too.
        paths = {(1,) * count: Hint(901) for count in range(4)}
    twin.check_propose([0], {"hints": paths}, hints=hints)
    drafted = twin.drafter.propose(ints(twin.drafter, [0]), hints=hints).tokens[0].tolist()
    assert {900, 901, 902}.intersection(drafted) == {forced} - {None}


@pytest.mark.parametrize("seed", range(4))
def test_budgets_and_costs_equal_the_reference(device, seed):
    rng = np.random.default_rng(seed)
    rows = (3, 9, 40, 600)[seed]
    drafter = small_drafter(device, max_requests=rows + 1, max_nodes=8, max_context=64)
    texts = [natural_text(rng, 60) for _ in range(20)]
    for slot in range(rows):
        drafter.add_request(slot, texts[slot % 20])
    slots = [-1, *range(rows)]
    full = propose(drafter, slots)
    probs = [[prob for _, _, prob in nodes] for nodes in full]
    curve = dg.CostCurve([rows, 3 * rows, 8 * rows], [1, 1.2, 3])
    for budget, cost in [
        (0, None),
        (rows + 1, None),
        (4 * rows, None),
        (9 * rows, None),
        (9 * rows, curve),
    ]:
        sizes = reference.trim(probs, budget, cost)
        expected = [nodes[:size] for nodes, size in zip(full, sizes, strict=True)]
        assert propose(drafter, slots, budget=budget, cost=cost) == expected
