"""Runs one part of `make gpu-check` in a process of its own, and judges it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]

SECONDS_TO_REPORT = 4
"""What a part that has run out of time gets on top, to say where it stood."""


@dataclass(frozen=True)
class Part:
    name: str
    seconds: float
    """What is kept for it. It also gets whatever earlier parts have left."""
    command: Sequence[str]
    output: Path | None = None
    """What the command writes: pytest's .xml, or a benchmark's .json."""
    environment: Mapping[str, str] = field(default_factory=dict)
    note: str = ""
    skip: str = ""
    """Why it cannot run."""
    required: bool = False
    """Whether to fail it if it, or any of its tests, is skipped."""
    clean_report: str = ""
    """A sanitizer's words for finding nothing. Its log must have them, and no error is excused."""
    extension: str = ""
    """A module that it imports, and that builds a torch extension for longer than its share."""


@dataclass
class Outcome:
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float = 0.0
    failures: list[str] = field(default_factory=list)
    skips: dict[str, int] = field(default_factory=dict)
    """Tests that did not run, by reason."""
    results: Any = None

    @property
    def skipped_any(self) -> bool:
        return self.status == "skipped" or bool(self.skips)


def find_cuda_tool(name: str) -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which(name) or shutil.which(name, path=toolkit)


@contextlib.contextmanager
def built_ahead(part: Part, log: Path) -> Iterator[Part]:
    """Builds the part's extension beside the earlier parts. Yields the part that will find it."""
    if not part.extension:
        yield part
        return
    # A folder of its own, since torch waits for ever on the lock that a killed build leaves.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        part = replace(part, environment={**part.environment, "TORCH_EXTENSIONS_DIR": folder})
        with _running([sys.executable, "-c", f"import {part.extension}"], part.environment, log):
            yield part


def run_part(part: Part, seconds: float, log: Path) -> Outcome:
    outcome = Outcome("skipped", part.skip) if part.skip else _run_and_judge(part, seconds, log)
    if part.required and outcome.status != "failed" and outcome.skipped_any:
        return replace(outcome, status="failed", detail=f"must run in full: {outcome.detail}")
    return outcome


def _run_and_judge(part: Part, seconds: float, log: Path) -> Outcome:
    if part.output:
        part.output.unlink(missing_ok=True)
    started = time.monotonic()
    status = _run(part, seconds, log)
    wrote = part.output is not None and part.output.exists()
    if status is None:
        outcome = Outcome("failed", f"stopped at its limit of {seconds:.0f} s; see {log}")
        if wrote and part.output.suffix == ".xml":
            with contextlib.suppress(ElementTree.ParseError):
                outcome.failures = _judge_tests(part.output, 0).failures
    elif wrote and part.output.suffix == ".xml":
        outcome = _judge_tests(part.output, status)
    elif status:
        last_words = log.read_text(errors="replace").strip().splitlines()[-8:]
        outcome = Outcome("failed", f"exit status {status}; see {log}")
        if not part.clean_report and (lack := _lack("\n".join(last_words))):
            outcome = Outcome("skipped", lack)
    elif part.clean_report not in log.read_text(errors="replace"):
        outcome = Outcome("failed", f"did not report `{part.clean_report}`; see {log}")
    elif part.output and not wrote:
        outcome = Outcome("failed", f"wrote no {part.output.name}; see {log}")
    else:
        outcome = Outcome("passed", part.note or str(part.output or log))
    # A benchmark writes its figures as they come, so one that did not end has some too.
    if wrote and part.output.suffix == ".json":
        outcome.results = json.loads(part.output.read_text())
    outcome.seconds = round(time.monotonic() - started, 1)
    return outcome


def _run(part: Part, seconds: float, log: Path) -> int | None:
    """Returns the exit status, or None if time ran out."""
    try:
        with _running(part.command, part.environment, log) as child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(seconds)
            # pytest shows its failures only at the end, and a traceback shows where a part hung.
            os.killpg(child.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(SECONDS_TO_REPORT)
            return None
    except OSError as error:
        log.write_text(f"{error}\n")
        return 127


@contextlib.contextmanager
def _running(
    command: Sequence[str], environment: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as file:
        child = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # A shell's background job ignores SIGINT, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield child
    finally:
        # Its workers too, or they would disturb the timings that follow.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _lack(error: str) -> str | None:
    """What the machine lacks, if that is the cause of the error."""
    if re.search(
        "LocalEntryNotFoundError|OfflineModeIsEnabled|find them in the cached files", error
    ):
        return "needs a model that is not in the cache"
    if "TVM FFI is missing" in error:
        return "needs tvm_ffi"
    missing = re.search(r"No module named '?(?!(?:draftgram|perf|tests)\b)(\w+)", error)
    return f"needs {missing[1]}" if missing and not find_spec(missing[1]) else None


def _last_error(traceback: str) -> str:
    """The lines of the exception that ended a test, without its source or what led up to it."""
    return "".join(re.findall(r"(?:^E .*\n?)+", traceback, re.MULTILINE)[-1:])


def _judge_tests(report: Path, status: int) -> Outcome:
    passed, failures, skips, excused = 0, [], Counter[str](), False
    for case in ElementTree.parse(report).iter("testcase"):
        faults = [element.text or "" for element in case if element.tag in ("failure", "error")]
        lacks = [_lack(_last_error(fault)) for fault in faults]
        if faults and all(lacks):
            skips[lacks[0]] += 1
            excused = True
        elif faults:
            failures.append(f"{case.get('classname')}::{case.get('name')}")
        elif (skipped := case.find("skipped")) is not None:
            skips[skipped.get("message", "")] += 1
        else:
            passed += 1
    if not failures and status != 0 and not (status == 1 and excused):
        failures.append(f"pytest's exit status was {status}")
    detail = f"{passed} passed, {len(failures)} failed, {skips.total()} skipped"
    verdict = "failed" if failures else "passed" if passed else "skipped"
    return Outcome(verdict, detail, failures=failures, skips=dict(skips))
