"""Finds the peers that `make bench-peers` installed, and imports single files of them."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import metadata, util
from pathlib import Path
from types import ModuleType

PEERS = Path(__file__).resolve().parents[2] / "build" / "peers"


def is_installed(peer: str) -> bool:
    return (PEERS / peer / "installed").exists()


def versions() -> dict[str, str]:
    folders = [str(marker.parent) for marker in PEERS.glob("*/installed")]
    return {package.name: package.version for package in metadata.distributions(path=folders)}


def failure(error: Exception) -> str:
    """Why a peer is skipped. A compiler's error ends with its cause."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def import_alone(peer: str, name: str, imports: Mapping[str, object]) -> ModuleType:
    """Runs one module of an engine without the rest: `imports` stand in for what it needs."""
    spec = util.spec_from_file_location(name, PEERS / peer / (name.replace(".", "/") + ".py"))
    module = util.module_from_spec(spec)
    displaced = {each: sys.modules[each] for each in imports if each in sys.modules}
    sys.modules.update(imports)
    try:
        spec.loader.exec_module(module)
    finally:
        for stand_in in imports:
            del sys.modules[stand_in]
        sys.modules.update(displaced)
    return module
