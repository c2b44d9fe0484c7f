"""The tokenizer, the files and the corpora that a command line names."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftgram.kernels.errors import CorpusError, InputError, printable

if TYPE_CHECKING:
    from draftgram.drafter.drafter import Drafter


def add_corpus_option(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--corpus",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="also draft from this corpus file or index; may be repeated",
    )


def add_reader_options(parser: argparse.ArgumentParser) -> None:
    """The options of every command that reads logs or corpus files."""
    add = parser.add_argument_group("reading files").add_argument
    add("--field", metavar="PATH", help="read this part of each record, as in data.items")
    add("--prompt-field", metavar="PATH", help="where records of another shape hold the prompt")
    add("--response-field", metavar="PATH", help="and the response, as in choices.0.text")
    add("--encoding", metavar="NAME", help="for files that are not Unicode")
    patterns: dict[str, Any] = {"action": "append", "default": [], "metavar": "PATTERN"}
    add("--include", **patterns, help="read only these files of a folder; may be repeated")
    add("--exclude", **patterns, help="leave out these; both are written as in .gitignore")
    add("--no-gitignore", action="store_true", help="also read what .gitignore files name")


def reader_options(args: argparse.Namespace) -> dict[str, Any]:
    """What to pass to `read_corpus` or `Log`."""
    names = ("field", "prompt_field", "response_field", "encoding", "include", "exclude")
    return {name: getattr(args, name) for name in names} | {"gitignore": not args.no_gitignore}


def add_namespace_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--namespace", metavar="NAME", help="only this namespace of the store")


def chosen_salt(args: argparse.Namespace) -> int | None:
    """How a history store knows the namespace that the options name. None stands for all."""
    from draftgram.corpus.history import namespace_salt

    return None if args.namespace is None else namespace_salt(args.namespace)


def print_facts(facts: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts))
    else:
        for name, value in facts.items():
            print(f"{name.replace('_', ' '):16} {'none' if value is None else printable(value)}")


def read_text(path: Path) -> str:
    """The text of a small file that an option names, with every line end as \\n."""
    from draftgram.corpus.readers.decoding import text_lines

    try:
        with path.expanduser().open("rb") as file:
            text = "".join(part for _, part in text_lines(str(path), file, None))
    except CorpusError as error:
        # These files have no option for their encoding.
        raise InputError(str(error).partition(", or name its encoding")[0]) from None
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def load_corpora(drafter: Drafter, paths: Iterable[Path]) -> None:
    for number, path in enumerate(paths, 1):
        drafter.corpora.add(f"corpus-{number}", path)


def load_tokenizer(name: str | None) -> Any:
    if name is None:
        return None
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # A bad name or a damaged file raises from several libraries.
        raise InputError(f"cannot load the tokenizer {name}: {error}") from None
