"""What draftgram adds to SGLang's scheduler, around its worker."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.speculative.external_corpus_manager import ExternalCorpusManager

from draftgram.integrations.sglang.registry import apply_hooks


@functools.cache
def extend_scheduler() -> None:
    state = "managers.scheduler_components.internal_state.SchedulerInternalStateController"
    apply_hooks(
        around={
            "speculative.external_corpus_manager.ExternalCorpusManager.add": _add_on_all_ranks,
        },
        after={
            f"{state}._add_speculative": _add_server_info,
            "managers.scheduler.Scheduler.init_request_dispatcher": _manage_corpora,
        },
    )


def _manage_corpora(_: None, scheduler: Any) -> None:
    """SGLang gives only its n-gram worker a manager."""
    if scheduler.external_corpus_manager is None:
        answer = scheduler.ipc_channels.send_to_tokenizer.send_output
        scheduler.external_corpus_manager = ExternalCorpusManager(scheduler.draft_worker, answer)


def _add_on_all_ranks(add: Callable[..., Any], manager: Any, request: Any) -> Any:
    """Stands around `ExternalCorpusManager.add`, which refuses a load while one is pending.

    Ranks may notice a load's end a step apart. Rank 0 answers the client, so its view counts.
    """
    pending = manager._pending_load
    if manager._worker.trees.group.broadcast_object(pending is not None):
        return add(manager, request) if pending is not None else None
    if pending is not None:
        pending[1].join()
        manager.check_pending_load()
    return add(manager, request)


def _add_server_info(_: None, controller: Any, state: dict[str, Any]) -> None:
    state["draftgram"] = controller.scheduler.draft_worker.trees.describe()
