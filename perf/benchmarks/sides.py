"""Runs one program against several checkouts, each in a process of its own, in turns.

The program reads a request from each line, and answers with a line of JSON.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

ROOT = Path(__file__).resolve().parents[2]

Sides: TypeAlias = "dict[str, subprocess.Popen[str]]"


def add_against(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", help="a commit or a checkout; without it, one side is timed")


def find_checkouts(against: str | None, folder: Path) -> dict[str, Path]:
    """This checkout as "now", and any other as "before". A commit is unpacked in `folder`."""
    if not against:
        return {"now": ROOT}
    if Path(against, "src", "draftgram").is_dir():
        return {"before": Path(against), "now": ROOT}
    command = ["git", "archive", against]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        sys.exit(
            f"--against: {against} is neither a checkout nor a commit of this clone. A shallow "
            f"clone needs `git fetch --unshallow`.\n{archive.stderr.decode().strip()}"
        )
    before = folder / "before"
    before.mkdir()
    subprocess.run(["tar", "-x", "-C", before], input=archive.stdout, check=True)
    return {"before": before, "now": ROOT}


@contextmanager
def open_sides(
    checkouts: Mapping[str, Path], arguments: Sequence[str], **environment: str
) -> Iterator[Sides]:
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, *arguments],
                    cwd=ROOT,
                    env=os.environ | environment | {"PYTHONPATH": str(checkout.resolve() / "src")},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for name, checkout in checkouts.items()
        }


def take_turns(sides: Sides, request: str, rounds: int) -> dict[str, list[Any]]:
    """Each side's answers, without that of a first round which warms it up."""
    answers: dict[str, list[Any]] = {name: [] for name in sides}
    for turn in range(1 + rounds):
        for name in sorted(sides, reverse=bool(turn % 2)):
            print(request, file=sides[name].stdin, flush=True)
            if not (answer := sides[name].stdout.readline()):
                sys.exit(f"the side {name!r} failed on {request}")
            answers[name].append(json.loads(answer))
    return {name: taken[1:] for name, taken in answers.items()}
