"""SGLang's grammar objects, as the drafter's hints ask them."""

from __future__ import annotations

from typing import Any

import torch

from draftgram.sampler.hints.engine import EngineGrammar


class SglangGrammar(EngineGrammar):
    def __init__(self, grammar: Any, length: int, row: torch.Tensor) -> None:
        super().__init__(grammar, length, row)
        self._current_token = grammar.current_token

    def accept(self, token: int) -> bool:
        try:
            self.grammar.accept_token(token)
        except ValueError:
            return False
        return True

    def fill(self) -> bool:
        words = self.row.numpy()
        words.fill(-1)  # While the model reasons, the grammar may leave the row as it is.
        self.grammar.fill_vocab_mask(self.row, 0)
        return bool((words != -1).any())

    def backend(self) -> Any:
        if hasattr(self.grammar, "_grammar_active"):  # A wrapper that waits for reasoning to end.
            return self.grammar.grammar if self.grammar._grammar_active() else None
        return self.grammar

    def rewind(self) -> None:
        super().rewind()
        self.grammar.current_token = self._current_token
