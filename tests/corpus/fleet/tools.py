"""Looks into stores, and into what drafters have taken from them."""

import numpy as np

from draftgram.corpus.fleet.contents import Contents
from draftgram.corpus.fleet.history_store import HistoryStore
from draftgram.corpus.fleet.location import parse_location
from draftgram.corpus.history import namespace_salt
from tests.corpus.store.tools import PATIENCE
from tests.drafter.tools import VOCAB, best_path, commit, propose, unique_text

TEXTS = [unique_text(400)[start : start + 40] for start in range(0, 400, 40)]
"""No two share a token."""


class Tokenizer:
    def __init__(self, name):
        self.name_or_path = f"models/{name}"

    def __len__(self):
        return 10

    def convert_ids_to_tokens(self, ids):
        return [f"{self.name_or_path}{number}" for number in ids]


def opened(store):
    return HistoryStore(parse_location(store))


def stored(store, namespace=None):
    with opened(store) as found:
        salt = None if namespace is None else namespace_salt(namespace)
        return [tokens.tolist() for tokens in Contents(found, salt).responses()]


def erase(store, namespace=None):
    with opened(store) as found:
        return found.erase(None if namespace is None else namespace_salt(namespace))


def synchronize(*drafters):
    for drafter in drafters:
        drafter.history.synchronize(PATIENCE)


def recites(drafter, text, **options):
    """Whether it goes on with `text` after its start. This takes a step, and commits nothing."""
    drafter.add_request(0, text[:20], **options)
    return best_path(drafter, 0)[:2] == text[20:22]


def decode(drafter, text, slot=1, **options):
    """Generates three tokens a step, yielding after each. It never calls `finish_request`."""
    drafter.add_request(slot, [0], **options)
    for start in range(0, len(text), 3):
        propose(drafter, [slot])
        commit(drafter, {slot: text[start : start + 3]})
        yield


def random_texts(count, length, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=(count, length)).tolist()


def stat(drafter, name):
    return drafter.history.store_stats()[name]
