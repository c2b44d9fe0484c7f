"""The replacement for `NgramCorpus` beside SGLang's own, which is compiled for the purpose."""

import inspect

import pytest

import tests.engines.sglang.in_process  # noqa: F401
from draftgram.integrations.sglang import NgramCorpus

TEXT = list(range(100, 140))
SEPARATOR = -(2**31)


@pytest.fixture(scope="module")
def stock():
    from sglang.srt.speculative.cpp_ngram.ngram_corpus import NgramCorpus

    return NgramCorpus


def test_it_has_the_signatures_of_sglangs(stock):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    for name, member in vars(stock).items():
        if isinstance(member, property):
            assert isinstance(getattr(NgramCorpus, name), property)
        elif name == "__init__" or not name.startswith("_"):
            assert positional(getattr(NgramCorpus, name)) == positional(member), name

    corpus = NgramCorpus()
    corpus.batch_put([TEXT, [*TEXT[:9], 7, 8], [*TEXT[:10], 9]])
    tokens, mask = corpus.batch_get(["a"], [TEXT[:9]], [9])
    tree = tokens.tolist(), mask.reshape(8, 8).tolist()
    assert corpus.leaf_paths_from_mask(*tree) == stock.leaf_paths_from_mask(None, *tree)


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except ValueError:
        return ValueError
    except RuntimeError:
        return RuntimeError


def session(corpus_class):
    """What a caller sees, other than the trees, over good calls and bad."""
    for bad in ("max_trie_depth", "min_bfs_breadth", "max_bfs_breadth", "draft_token_num"):
        yield outcome(corpus_class, **{bad: 0})
    yield outcome(corpus_class, match_type="DFS")
    corpus = corpus_class(external_sam_budget=4, external_corpus_max_tokens=50)
    yield outcome(corpus.batch_get, ["a"], [[]], [0])
    yield [(a.shape, a.dtype) for a in corpus.batch_get(["a", "b"], [[1], [2, 3]], [1, 2])]
    for name, chunks in (
        ("text", [TEXT[:9], [*TEXT[9:20], SEPARATOR, *TEXT[20:]]]),
        ("text", [[1]]),
        ("big", [TEXT]),
        ("empty", []),
        ("small", [[1, 2]]),
    ):
        yield (count := outcome(corpus.load_external_corpus_named, name, chunks))
        if isinstance(count, int):
            corpus.commit_external_corpus_load(name, count)
        yield corpus.list_external_corpora(), corpus.remaining_token_budget
    corpus.reset()
    for name in ("text", "unknown"):
        yield corpus.remove_external_corpus(name)
        yield corpus.list_external_corpora(), corpus.remaining_token_budget


def test_it_has_the_layouts_counts_and_errors_of_sglangs(stock):
    assert list(session(NgramCorpus)) == list(session(stock))
