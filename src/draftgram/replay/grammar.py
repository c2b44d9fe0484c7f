"""Runs a sampler beside a replay, so that each request's grammar can give the drafter hints."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from draftgram import Drafter, DraftTree, GrammarError, InputError, Sampler, SamplingParams, Status
from draftgram.replay.run import Admission
from draftgram.sampler.hints.refining import propose_refined

HINT_MODES = ("nodes", "root", "ahead")
"""Ask the grammar at every node; at the root, after a wait; or a step ahead, with no wait."""


class GrammarGuide:
    """The sampler sees logits that allow only the recorded token.

    A request goes on without its grammar once that refuses the recording, as a model under the
    grammar would have written something else.
    """

    def __init__(self, sampler: Sampler, mode: str) -> None:
        self._sampler = sampler
        self._mode = mode
        shape = sampler.max_requests, sampler.max_nodes, sampler.vocab_size
        self._logits = torch.full(shape, -torch.inf, dtype=torch.float16, device=sampler.device)
        self.refused_schemas = 0
        self.refused_responses = 0

    def admit(self, slot: int, admission: Admission) -> None:
        grammar, schema = None, admission.schema
        if schema is not None:
            spec = {"type": "json_schema", "json_schema": {"name": "trace", "schema": schema}}
            try:
                grammar = self._sampler.grammars.compile(spec, layout="spaced", extra_keys=False)
            except GrammarError:
                self.refused_schemas += 1
        params = SamplingParams(temperature=0, grammar=grammar)
        try:
            self._sampler.add_request(slot, admission.prompt, params, admission.begun)
        except InputError:
            self._drop_grammar(slot)

    def propose(self, drafter: Drafter, slots: torch.Tensor, **options: Any) -> DraftTree:
        hints = self._sampler.hints(slots, wait=self._mode != "ahead")
        propose = partial(drafter.propose, slots, hints=hints, **options)
        refine = partial(self._sampler.refine_hints, slots)
        tree = propose_refined(propose, refine) if self._mode == "nodes" else propose()
        self._sampler.prepare(slots, tree)
        return tree

    def verify(
        self,
        slots: torch.Tensor,
        tree: DraftTree,
        paths: list[list[int]],
        tokens: NDArray[np.int32],
    ) -> None:
        cells = [
            (row, node, int(tokens[row, depth]))
            for row, path in enumerate(paths)
            for depth, node in enumerate([0, *path])
        ]
        recorded = tuple(torch.tensor(cells, device=slots.device).T)
        self._logits[recorded] = 0
        out = self._sampler.verify(slots, tree, self._logits[: len(paths)])
        self._logits[recorded] = -torch.inf
        results = zip(slots.tolist(), out.counts.tolist(), out.status.tolist(), paths, strict=True)
        for slot, count, status, path in results:
            if status != Status.RUNNING and count <= len(path):
                self._drop_grammar(slot)

    def _drop_grammar(self, slot: int) -> None:
        self.refused_responses += 1
        self._sampler.add_request(slot, [0], SamplingParams(temperature=0))
