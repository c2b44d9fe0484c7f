"""Picks the subcommand, and turns each of its errors and warnings into one line."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from draftgram import __version__
from draftgram.kernels.errors import DraftgramError, InputError, allocating, printable

_COMMANDS = ("generate", "replay", "step-times", "corpus", "history", "doctor")
# A store's URL that is given in the wrong place comes back in the complaint.
_PASSWORD = re.compile(r"(:/+[^\s:/]*:)\S*(?=@)|([?&]\w*password=)[^\s&]*")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a wrong argument, 1 for any other failure."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        args = _parser(argv[0] if argv else None).parse_args(argv)
        with warnings.catch_warnings(), allocating("this command"):
            warnings.showwarning = lambda message, *_, **__: _say(message)
            status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would fail again on its flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DraftgramError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename and error.strerror:
            message = f"{error.filename}: {error.strerror}"
        _say(message)
        return 2 if isinstance(error, InputError) else 1


def _say(message: object) -> None:
    print("draftgram:", _one_line(message), file=sys.stderr)


def _one_line(message: object) -> str:
    return _PASSWORD.sub(r"\1\2***", " ".join(printable(message).split()))


def _parser(command: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="draftgram", description="N-gram speculative decoding and constrained sampling."
    )
    parser.add_argument("--version", action="version", version=f"draftgram {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # A command does not pay for the others' imports.
    for name in [command] if command in _COMMANDS else _COMMANDS:
        importlib.import_module(f"draftgram.cli.{name.replace('-', '_')}").register(commands)
    return parser
