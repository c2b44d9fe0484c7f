"""Where draftgram enters SGLang."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable
from typing import Any

import sglang
import torch

from draftgram.integrations.sglang.ngram_corpus import NgramCorpus
from draftgram.integrations.sglang.options import check_flags, check_version, read_options
from draftgram.kernels.errors import InputError


def install() -> None:
    check_version(sglang.__version__)
    read_options(os.environ)
    if torch.version.hip:
        raise InputError("it has no kernels for ROCm")
    _register("speculative.cpp_ngram.ngram_corpus.NgramCorpus", NgramCorpus, "replace")
    _register("server_args.ServerArgs.check_server_args", _check_server_args, "after")
    _register("speculative.spec_info.SpeculativeAlgorithm.create_worker", _create_worker, "around")


def _register(target: str, hook: Callable[..., Any], kind: str) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = f"sglang.srt.{target}"
    # The registry only logs a target that it cannot find.
    pkgutil.resolve_name(target)
    HookRegistry.register(target, hook, HookType(kind))


def _check_server_args(_: None, server_args: Any) -> None:
    """Runs in the launching process, before any weights are loaded."""
    from sglang.srt.arg_groups.model_override_base import resolving_view

    try:
        check_flags(resolving_view(server_args), read_options(os.environ))
    except InputError as error:
        raise InputError(f"draftgram: {error}") from None


def _create_worker(create: Callable[..., type], algorithm: Any, server_args: Any) -> type:
    """Runs in a scheduler. Only there are the worker's heavy imports wanted."""
    if not algorithm.is_ngram():
        return create(algorithm, server_args)
    from sglang.srt.plugins.hook_registry import HookRegistry

    from draftgram.integrations.sglang import worker

    manager = "speculative.external_corpus_manager.ExternalCorpusManager"
    state = "managers.scheduler_components.internal_state.SchedulerInternalStateController"
    _register(f"{manager}.add", worker.add_on_all_ranks, "around")
    _register(f"{state}._add_speculative", worker.add_server_info, "after")
    _register("speculative.eagle_worker_common.accept_draft_tree", worker.accept_tree, "around")
    HookRegistry.apply_hooks()
    return worker.Worker
