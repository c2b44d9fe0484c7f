"""Hints from vLLM's own grammars. Its scheduler has those, and sends the hints with their masks.

So all ranks get the same hints in the same step, and vLLM's masks alone decide the output.
"""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.v1.core.sched.output import GrammarOutput

from draftgram.integrations.serving.ahead import HintsAhead
from draftgram.integrations.vllm.hooks import around, our_options
from draftgram.sampler.hints.ahead import HintGraph
from draftgram.sampler.hints.engine import EngineGrammar, make_scout


@dataclass(slots=True)
class HintedGrammarOutput(GrammarOutput):  # type: ignore[misc]
    hints: dict[str, HintGraph]
    """By request id."""


class _Grammar(EngineGrammar):
    def accept(self, token: int) -> bool:
        return bool(self.grammar.accept_tokens("draftgram", [token]))

    def fill(self) -> bool:
        self.grammar.fill_bitmask(self.row, 0)
        return True


class _SchedulerHints:
    def __init__(self, config: Any, manager: Any, questions: int) -> None:
        vocab_size = config.model_config.get_vocab_size()
        # That launcher gives each rank a scheduler of its own, and their clocks differ.
        is_alone = config.parallel_config.distributed_executor_backend != "external_launcher"
        scout = make_scout(manager.tokenizer, vocab_size)
        self.ahead = HintsAhead(scout, questions, time.monotonic if is_alone else None)
        self._row = torch.empty(1, -(-vocab_size // 32), dtype=torch.int32, device="cpu")

    def add_to(self, masks: Any, scheduler: Any, step: Any) -> HintedGrammarOutput:
        chains, manager = {}, scheduler.structured_output_manager
        for name in masks.structured_output_request_ids:
            request = scheduler.requests[name]
            grammar = request.structured_output_request.grammar
            # Outlines can take back only a chain's length, and names no forced text.
            can_look_ahead = hasattr(grammar, "matcher") or hasattr(grammar, "ll_matcher")
            is_reasoning = manager._get_constraint_bounds(request, ()).constraint_start > 0
            if can_look_ahead and not is_reasoning:
                drafts = (t for t in step.scheduled_spec_decode_tokens.get(name, ()) if t >= 0)
                chain = request.all_token_ids[-1], *drafts
                chains[name] = _Grammar(grammar, request.num_tokens, self._row), chain
        names = masks.structured_output_request_ids
        return HintedGrammarOutput(names, masks.grammar_bitmask, self.ahead.find(chains))


@functools.cache
def extend_scheduler() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    by_scheduler: WeakKeyDictionary[Any, _SchedulerHints] = WeakKeyDictionary()

    @around(Scheduler)
    def __init__(stock: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        stock(scheduler, *args, **kwargs)
        config, manager = scheduler.vllm_config, scheduler.structured_output_manager
        options = our_options(config.speculative_config)
        if options and options.hint_nodes and not config.model_config.skip_tokenizer_init:
            by_scheduler[scheduler] = _SchedulerHints(config, manager, options.hint_nodes)

    @around(Scheduler)
    def get_grammar_bitmask(stock: Any, scheduler: Any, step: Any) -> Any:
        if (hints := by_scheduler.get(scheduler)) is None:
            return stock(scheduler, step)
        hints.ahead.begin_step()
        masks = stock(scheduler, step)
        return None if masks is None else hints.add_to(masks, scheduler, step)
