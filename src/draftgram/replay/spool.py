"""Keeps a tokenised log on disk, so that many passes read it without holding it in memory."""

from __future__ import annotations

import pickle
import random
import tempfile
from collections.abc import Iterable, Iterator
from itertools import pairwise

from draftgram.replay.shared_prompts import SharedPrompts, shared_length
from draftgram.replay.trace import Conversation

_SAMPLE_SIZE = 64
_SAMPLED_LENGTHS = 16, 64
"""A shorter response is in a corpus by chance, and so long a start tells whether one is there."""


class Spool:
    """One pass may be under way at a time."""

    def __init__(self, conversations: Iterable[Conversation]) -> None:
        self.conversations = self.longest = self.longest_prediction = self.largest_id = 0
        self.tokens = self.prompt_tokens = 0
        self.has_schema = False
        self.sample: list[list[int]] = []
        """The starts of some responses, drawn evenly from the whole log."""
        self._eligible, self._random = 0, random.Random(0)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        for conversation in conversations:
            if conversation.requests:
                self._note(conversation)
                pickle.dump(_packed(conversation), self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[Conversation]:
        self._file.seek(0)
        return (_unpacked(*pickle.load(self._file)) for _ in range(self.conversations))

    def close(self) -> None:
        self._file.close()

    def _note(self, conversation: Conversation) -> None:
        self.conversations += 1
        self.has_schema |= conversation.schema is not None
        for request in conversation.requests:
            self.tokens += len(request.response)
            self.prompt_tokens += len(request.prompt)
            self.longest = max(self.longest, len(request.prompt) + len(request.response))
            self.largest_id = max(self.largest_id, *request.response)
            self.longest_prediction = max(self.longest_prediction, len(request.prediction))
            if len(request.response) >= _SAMPLED_LENGTHS[0]:
                self._eligible += 1
                start = list(request.response[: _SAMPLED_LENGTHS[1]])
                if len(self.sample) < _SAMPLE_SIZE:
                    self.sample.append(start)
                elif (place := self._random.randrange(self._eligible)) < _SAMPLE_SIZE:
                    self.sample[place] = start


def _packed(conversation: Conversation) -> tuple[Conversation, list[int]]:
    """Each prompt loses the start that it shares with the one before, which pickle would copy."""
    requests = conversation.requests
    shared = [0, *(shared_length(a.prompt, b.prompt) for a, b in pairwise(requests))]
    rests = [r._replace(prompt=r.prompt[n:]) for r, n in zip(requests, shared, strict=True)]
    return conversation._replace(requests=rests), shared


def _unpacked(conversation: Conversation, shared: list[int]) -> Conversation:
    prompts = SharedPrompts()
    rests = zip(conversation.requests, shared, strict=True)
    requests = [rest._replace(prompt=prompts.add(n, rest.prompt)) for rest, n in rests]
    return conversation._replace(requests=requests)
