"""`draftgram corpus`: builds a ready index, or describes one."""

from __future__ import annotations

import argparse
import itertools
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from draftgram.cli.inputs import (
    add_namespace_option,
    add_reader_options,
    chosen_salt,
    load_tokenizer,
    print_facts,
    reader_options,
)
from draftgram.kernels.errors import CorpusError, InputError, printable
from draftgram.kernels.limits import MAX_VOCAB

if TYPE_CHECKING:
    from draftgram.corpus.fleet.history_store import HistoryStore
    from draftgram.kernels.checks import TokenIds


def register(commands: argparse._SubParsersAction[Any]) -> None:
    parser = commands.add_parser("corpus", help="build or describe a ready index of a corpus")
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    build = actions.add_parser("build", help="tokenize and index corpus files")
    build.add_argument("inputs", nargs="+", metavar="PATH", help="a file, folder or history store")
    build.add_argument("-o", "--output", required=True, metavar="FILE", help="the index to write")
    build.add_argument("--tokenizer", metavar="NAME_OR_DIR", help="the model's tokenizer")
    build.add_argument(
        "--vocab-size",
        type=int,
        metavar="N",
        help="default: a store's or the tokenizer's",
    )
    build.add_argument("--format", choices=("json", "text"), help="default: by name and content")
    add_namespace_option(build)
    add_reader_options(build)
    build.set_defaults(run=_build)

    info = actions.add_parser("info", help="verify and describe an index")
    info.add_argument("index", metavar="FILE")
    info.add_argument("--tokenizer", metavar="NAME_OR_DIR", help="check the index against it")
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_info)


def _build(args: argparse.Namespace) -> int:
    import numpy as np

    from draftgram.corpus.fleet.history_store import HistoryStore, is_store
    from draftgram.corpus.fleet.location import parse_location
    from draftgram.corpus.index.documents import text_pieces
    from draftgram.corpus.index.file import save_index
    from draftgram.corpus.index.trie_build import build_trie

    with ExitStack() as stack:
        stores = {
            path: stack.enter_context(HistoryStore(parse_location(path)))
            for path in args.inputs
            if is_store(path)
        }
        # A mistyped store is no store, so the other complaints would mislead.
        for path in args.inputs:
            if path not in stores:
                os.stat(path)
        if args.tokenizer is None and args.vocab_size is None and not stores:
            raise InputError("pass --tokenizer, or --vocab-size for files of token ids")
        if chosen_salt(args) is not None and not stores:
            raise InputError("only a history store has namespaces, and no input is one")
        _check_output(args.output)
        tokenizer = load_tokenizer(args.tokenizer)
        vocab_size = _vocab_size(args.vocab_size, tokenizer, list(stores.values()))
        vocabularies = [store.header().vocabulary for store in stores.values()]
        known = next(((v.fingerprint, v.name) for v in vocabularies if v.fingerprint), None)
        pieces = text_pieces(_documents(args, tokenizer, stores), vocab_size)
        text = np.concatenate([piece for piece, _ in pieces])
    if sys.stderr.isatty():
        print("indexing...", file=sys.stderr)
    trie = build_trie(text, vocab_size)
    if not trie.tokens:
        raise CorpusError("the input holds no tokens")
    save_index(
        args.output, trie, vocab_size, tokenizer, private=bool(stores), known_tokenizer=known
    )
    print(f"{printable(args.output)}: {trie.tokens:,} tokens, {trie.nbytes:,} bytes")
    return 0


def _vocab_size(given: int | None, tokenizer: Any, stores: list[HistoryStore]) -> int:
    """A store knows the model's, which may be larger than the tokenizer's. All must agree."""
    from draftgram.corpus.fleet.history_store import Vocabulary
    from draftgram.kernels.checks import check_int

    if given is None:
        given = stores[0].header().vocabulary.size if stores else len(tokenizer)
    size = check_int("--vocab-size", given, 1, MAX_VOCAB)
    for store in stores:
        store.check(store.header(), Vocabulary.of(size, tokenizer))
    # Without --tokenizer, stores of two tokenizers would each pass that check.
    for store, other in itertools.combinations(stores, 2):
        other.check(other.header(), store.header().vocabulary)
    return size


def _check_output(path: str) -> None:
    """Fails before the long part, and never lets an index replace a corpus's source."""
    from draftgram.corpus.index.file import is_index_file

    if not os.access(os.path.dirname(os.path.realpath(path)), os.W_OK):
        raise CorpusError(f"cannot write {path}: its folder is missing or read-only")
    if os.path.exists(path) and not is_index_file(path):
        is_empty_file = os.path.isfile(path) and not os.path.getsize(path)
        if not is_empty_file:
            raise CorpusError(f"{path} exists and is no index: choose another name")


def _documents(
    args: argparse.Namespace, tokenizer: Any, stores: dict[str, HistoryStore]
) -> Iterator[TokenIds]:
    from tqdm import tqdm

    from draftgram.corpus.fleet.contents import Contents
    from draftgram.corpus.readers.files import read_corpus

    options = {"format": args.format, **reader_options(args)}
    for path in args.inputs:
        if store := stores.get(path):
            contents = Contents(store, chosen_salt(args))
            yield from contents.responses()
            if damaged := contents.damaged_records:
                warnings.warn(f"{store.label}: skipped {damaged:,} damaged records", stacklevel=1)
            continue
        # Warnings wait until the progress bar has left its line.
        with (
            warnings.catch_warnings(record=True) as notes,
            tqdm(desc=printable(path), unit="B", unit_scale=True) as bar,
        ):

            def show(done: int, total: int) -> None:
                bar.total = total or None
                bar.update(done - bar.n)

            yield from read_corpus(path, tokenizer, progress=show, **options)
        for note in notes:
            warnings.warn(note.message, stacklevel=1)


def _info(args: argparse.Namespace) -> int:
    from draftgram.corpus.index.file import index_header, load_index

    header = index_header(args.index)
    if args.tokenizer and not header.fingerprint:
        raise CorpusError(f"{args.index} was built without a tokenizer, so none can be checked")
    trie = load_index(args.index, header.vocab_size, load_tokenizer(args.tokenizer))
    tokens = trie.tokens
    facts = {
        "version": header.version,
        "tokenizer": header.metadata.get("tokenizer_name") or None,
        "fingerprint": header.fingerprint or None,
        "vocab_size": header.vocab_size,
        "documents": len(trie.text) - tokens - 1,
        "tokens": tokens,
        "bytes": trie.nbytes,
        "bytes_per_token": round(trie.nbytes / max(tokens, 1), 1),
        "sha256": header.metadata["sha256"],
    }
    print_facts(facts, args.json)
    return 0
