"""`draftgram history`: describes or erases a history store."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from draftgram.cli.inputs import add_namespace_option, chosen_salt, print_facts
from draftgram.kernels.errors import printable

if TYPE_CHECKING:
    from draftgram.corpus.fleet.history_store import HistoryStore


def register(commands: argparse._SubParsersAction[Any]) -> None:
    parser = commands.add_parser("history", help="describe or erase a history store")
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    info = actions.add_parser("info", help="verify and describe a store")
    info.add_argument("--json", action="store_true", help="print JSON")
    clear = actions.add_parser("clear", help="erase responses, also in the running drafters")
    for action, run in ((info, _info), (clear, _clear)):
        action.add_argument("store", metavar="STORE", help="a path or a Redis URL")
        add_namespace_option(action)
        action.set_defaults(run=run)


def _open(args: argparse.Namespace) -> HistoryStore:
    from draftgram.corpus.fleet.history_store import HistoryStore
    from draftgram.corpus.fleet.location import parse_location

    return HistoryStore(parse_location(args.store))


def _info(args: argparse.Namespace) -> int:
    from draftgram.corpus.fleet.contents import Contents
    from draftgram.corpus.fleet.history_store import FORMAT

    with _open(args) as store:
        header, contents, responses = store.header(), Contents(store, chosen_salt(args)), set()
        for fragments in contents.fragments():
            responses.update(fragments.table["response"].tolist())
    facts = {
        "format": FORMAT,
        "version": header.version,
        "tokenizer": header.vocabulary.name or None,
        "fingerprint": header.vocabulary.fingerprint or None,
        "vocab_size": header.vocabulary.size,
        "namespaces": len(contents.tokens_by_salt),
        "responses": len(responses),
        "tokens": contents.tokens_by_salt.total(),
        "bytes": contents.nbytes,
        "damaged_records": contents.damaged_records,
    }
    print_facts(facts, args.json)
    return 0


def _clear(args: argparse.Namespace) -> int:
    with _open(args) as store:
        tokens = store.erase(chosen_salt(args))
    print(f"{printable(store.label)}: erased {tokens:,} tokens")
    return 0
