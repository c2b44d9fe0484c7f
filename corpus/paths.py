"""Finds and opens corpus files, if need be without ever leaving a root folder."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from draftgram.corpus.pacing import paced
from draftgram.kernels.errors import CorpusError

PathLike: TypeAlias = str | os.PathLike[str]


def locate(path: PathLike, root: PathLike | None) -> Path:
    """With a root, takes `path` relative to it, resolves links, and refuses what lies outside."""
    if "\0" in os.fspath(path):
        raise CorpusError(f"{os.fspath(path)!r} is not a valid path")
    if root is None:
        return Path(path)
    top = os.path.realpath(root)
    real = Path(os.path.realpath(os.path.join(top, path)))
    # At a link that loops, realpath gives up and leaves the rest of the path unresolved.
    if not real.is_relative_to(top) or os.path.realpath(real) != str(real):
        raise CorpusError(f"{path} is outside the root folder for corpus files")
    return real


@contextmanager
def open_file(path: PathLike, root: PathLike | None) -> Iterator[BinaryIO]:
    """Opens a file to read. An OSError, then or later, becomes a CorpusError that names it."""
    real = locate(path, root)
    try:
        with open(real if root is None else _open_inside(real, root), "rb") as file:
            yield file
    except OSError as error:
        raise CorpusError(f"{path}: {error.strerror or error}") from None


def list_files(folder: PathLike, root: PathLike | None) -> list[Path]:
    """The regular files under a folder, in order of name, less hidden ones. Follows links."""
    return [path for path, mode in paced(_walk(Path(folder), root)) if stat.S_ISREG(mode)]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _walk(folder: Path, root: PathLike | None) -> Iterator[tuple[Path, int]]:
    visited: set[str] = set()
    pending = [folder]
    while pending:
        path = pending.pop()
        real = os.path.realpath(locate(path, root))
        if real in visited:
            continue
        visited.add(real)
        try:
            mode = os.stat(real).st_mode
            names = os.listdir(real) if stat.S_ISDIR(mode) else []
        except OSError as error:
            raise CorpusError(f"{path}: {error.strerror}") from None
        pending += [path / name for name in sorted(names, reverse=True) if not is_hidden(name)]
        yield path, mode


def _open_inside(real: Path, root: PathLike) -> int:
    """Follows no link, so one that is swapped in after `locate` cannot lead out of the root."""
    top = os.path.realpath(root)
    descriptor = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
    for name in real.relative_to(top).parts:
        parent = descriptor
        try:
            # Non-blocking, or opening a pipe would hang.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError("not a regular file")
    return descriptor
