"""Keeps a tokenised log on disk, so that many passes read it without holding it in memory."""

from __future__ import annotations

import pickle
import random
import tempfile
from collections.abc import Iterable, Iterator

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
                pickle.dump(conversation, self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[Conversation]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self.conversations))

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
