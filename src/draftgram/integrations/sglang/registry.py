"""Hooks into SGLang, by kind, for targets below `sglang.srt`."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any


def register_hooks(**by_kind: Mapping[str, Callable[..., Any]]) -> None:
    """SGLang applies them once all plugins have loaded."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for kind, hooks in by_kind.items():
        for target, hook in hooks.items():
            # The registry only logs a target that it cannot find.
            pkgutil.resolve_name(f"sglang.srt.{target}")
            HookRegistry.register(f"sglang.srt.{target}", hook, HookType(kind))


def apply_hooks(**by_kind: Mapping[str, Callable[..., Any]]) -> None:
    """For targets that only some processes import, later on."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    register_hooks(**by_kind)
    HookRegistry.apply_hooks()
