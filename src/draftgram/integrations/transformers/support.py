"""Finds out whether a model can verify trees, and up to what length."""

from __future__ import annotations

import sys
from typing import Any

import torch

from draftgram.integrations.transformers.forward import GROUPED_SDPA, Forward
from draftgram.integrations.transformers.tree_batch import TreeBatch, layer_types
from draftgram.kernels.errors import InputError
from draftgram.kernels.tree import DraftTree

_MASKED_LAYERS = {"full_attention", "sliding_attention", "dummy"}


def check_model(model: Any) -> None:
    """Refuses what not even the fallback can run."""
    name = type(model).__name__
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise InputError(f"model must be a transformers causal language model, not {name}")
    if model.config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model; only decoders are supported")
    if model.training:
        raise InputError(f"{name} is in training mode, where dropout is on: call model.eval()")


def has_dynamic_rope(config: Any) -> bool:
    return any("dynamic" in rope.get("rope_type", "") for rope in _ropes(config))


def position_limit(config: Any) -> int | None:
    """The positions that the model has, or None if it has no last one."""
    if has_dynamic_rope(config):
        return None
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        if isinstance(limit := getattr(config, name, None), int) and limit > 0:
            return limit
    return None


def tree_limit(config: Any) -> int:
    """The positions that a batch may use.

    Some RoPE variants change their frequencies, for the whole batch, once any position passes a
    threshold. A draft or a neighbour must not set that off.
    """
    limits = [position_limit(config) or sys.maxsize]
    if has_dynamic_rope(config):
        limits.append(config.max_position_embeddings - 1)
    for rope in _ropes(config):
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"] - 1)
    return min(limits)


def tree_obstacle(forward: Forward) -> str | None:
    """Why the model cannot verify trees, or None if it can."""
    model, attention = forward.model, forward.config._attn_implementation
    if others := set(layer_types(forward.config)) - _MASKED_LAYERS:
        return f"its {' and '.join(sorted(others))} layers cannot take a tree"
    if getattr(model, "_is_stateful", False):
        return "it has recurrent state"
    if "position_ids" not in forward.parameters or getattr(forward.config, "alibi", False):
        return "it takes positions from the order of its tokens"
    if not getattr(model, "_supports_attention_backend", False):
        return "its attention is not the standard one of transformers"
    if attention not in ("sdpa", "eager", GROUPED_SDPA):
        return f"{attention} takes no tree mask; load it with attn_implementation='sdpa'"
    try:
        return None if _passes_trial(forward) else "a trial tree did not give its usual logits"
    except torch.OutOfMemoryError:
        raise
    except (TypeError, ValueError, RuntimeError, IndexError, KeyError, AttributeError) as error:
        return f"a trial tree raised {type(error).__name__}: {error}"


def _passes_trial(forward: Forward) -> bool:
    """Compares a branching tree, beside a longer row, with an ordinary pass over one path."""
    device = forward.device
    ids = [forward.config.vocab_size * i // 23 for i in range(5, 20)]
    batch = TreeBatch(forward, 2)
    batch.add(ids[:2])
    batch.add(ids[8:])
    if len(batch.cache.layers) != len(layer_types(forward.config)):
        return False  # The model rearranges its cache.
    tree = DraftTree.empty(2, 6, device=device)
    tree.tokens[:] = torch.tensor(ids[2:8])
    tree.parents[:] = torch.tensor([-1, 0, 0, 1, 0, 4])
    tree.sizes[:] = 6
    path = [0, 4, 5]
    inputs = batch.inputs(tree)
    actual = batch.run(inputs)[0, path].float()
    context = torch.tensor([ids[:2] + [ids[2 + node] for node in path]], device=device)
    expected = forward(input_ids=context, use_cache=False).logits[0, 2:].to(actual)
    # Rounding differs with the shape of a pass, and much so in fewer bits.
    exact = _computes_in_float32(forward)
    if not (actual - expected).norm() <= (2e-3 if exact else 0.2) * expected.norm():
        return False

    # What must not matter at all is held to a tighter bound, in a pass of the same shape: the
    # tokens of other branches, and the length that the cache reports, which is the longest row's.
    inputs["input_ids"][:, 1:4] = ids[-1]
    batch.cache.get_seq_length = lambda layer_idx=0: 1 << 20
    again = batch.run(inputs)[0, path].float()
    return bool((again - actual).norm() <= (1e-4 if exact else 0.02) * actual.norm())


def _computes_in_float32(forward: Forward) -> bool:
    backend: Any = torch.backends.cuda if forward.device.type == "cuda" else torch.backends.mkldnn
    return (
        forward.model.dtype is torch.float32
        and not hasattr(forward.model, "hf_quantizer")
        and not torch.is_autocast_enabled(forward.device.type)
        and backend.matmul.fp32_precision not in ("tf32", "bf16")
    )


def _ropes(config: Any) -> list[dict[str, Any]]:
    """The RoPE settings: one for the model, or one for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [settings, *(value for value in settings.values() if isinstance(value, dict))]
