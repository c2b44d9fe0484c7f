"""The build cache for host libraries and cubins.

An entry is one file, named by the key of all that went into it and the digest of its bytes. It is
published by rename and no lock is taken, so racing and killed builds cannot block or damage it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from draftgram.kernels.errors import BackendError

_ABANDONED_AFTER_SECONDS = 24 * 3600


def cache_dir() -> Path:
    if chosen := os.environ.get("DRAFTGRAM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftgram"


def cached_build(
    name: str, suffix: str, inputs: Mapping[str, object], build: Callable[[Path], None]
) -> Path:
    """Returns the file that `build(path)` writes, building it unless `inputs` were seen before."""
    folder = cache_dir()
    stem = f"{name}-{_digest(json.dumps(inputs, sort_keys=True).encode())}"
    try:
        for entry in folder.glob(f"{stem}-*{suffix}"):
            with contextlib.suppress(OSError):
                if entry.name == f"{stem}-{_digest(entry.read_bytes())}{suffix}":
                    return entry
                entry.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_builds(folder)
        with tempfile.TemporaryDirectory(prefix="building-", dir=folder) as scratch:
            output = Path(scratch, name + suffix)
            build(output)
            return output.replace(folder / f"{stem}-{_digest(output.read_bytes())}{suffix}")
    except OSError as error:
        raise BackendError(
            f"cannot build in {folder} ({error}); set DRAFTGRAM_CACHE_DIR to a writable folder"
        ) from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _remove_abandoned_builds(folder: Path) -> None:
    for scratch in folder.glob("building-*"):
        with contextlib.suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(scratch)
