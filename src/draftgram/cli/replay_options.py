"""The options of `draftgram replay`, and which of them go together."""

from __future__ import annotations

import argparse
import math
from itertools import pairwise
from pathlib import Path

from draftgram.cli.inputs import add_corpus_option, add_reader_options
from draftgram.kernels.checks import check_int
from draftgram.kernels.errors import InputError
from draftgram.kernels.limits import MAX_NODES, MAX_REQUESTS
from draftgram.replay.engines import ENGINES
from draftgram.replay.grammar import HINT_MODES


def add_replay_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", type=Path, nargs="+", metavar="LOG", help="files or folders, read as one log")
    add("--tokenizer", required=True, metavar="NAME", help="a Hugging Face name, or a folder")
    add("--as-chat", action="store_true", help="put plain prompts through the chat template")
    add_corpus_option(add)
    add("--draft-model", metavar="NAME", help="merge the guesses of this transformers model")
    add("--draft-steps", type=int, default=3, metavar="K", help="its guesses a step (default: 3)")
    add(
        "--draft-acceptance",
        type=float,
        nargs="+",
        metavar="P",
        help="in its place: the share of steps in which your drafter's 1st, 2nd... guess holds",
    )
    add("--draft-seconds", type=float, metavar="S", help="the time that either adds to a step")
    add("--engine", choices=ENGINES, help="draft what this engine can verify")
    add("--step-times", type=Path, metavar="FILE", help="estimate the engine's speed-up from these")
    add(
        "--concurrency",
        type=int,
        action="extend",
        nargs="+",
        metavar="C",
        help="numbers of requests in flight to estimate for (default: 1 8 32)",
    )
    add("--nodes", type=int, default=16, metavar="N", help="tree size, root included (default: 16)")
    add("--chain", action="store_true", help="draft chains instead of trees")
    add("--batch", type=int, default=8, metavar="B", help="conversations in flight (default: 8)")
    add("--budget", type=float, metavar="X", help="share X nodes a request over the whole batch")
    add("--grammar", action="store_true", help="let each record's schema draft too")
    add(
        "--hints",
        choices=HINT_MODES,
        help="ask the grammar at all nodes (the default), at the root, or a step ahead",
    )
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: CUDA if there is one)")
    add("--json", action="store_true", help="print the result as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the estimates, or else other tree sizes")
    add_reader_options(parser)


def check_replay_options(args: argparse.Namespace) -> None:
    check_int("--nodes", args.nodes, 1, MAX_NODES)
    check_int("--batch", args.batch, 1, MAX_REQUESTS)
    for concurrency in args.concurrency or ():
        check_int("--concurrency", concurrency, 1, MAX_REQUESTS)
    if args.budget is not None and not 1 <= args.budget <= args.nodes:
        raise InputError(f"--budget must be from 1 to --nodes ({args.nodes}), not {args.budget}")
    if args.plot and args.budget is not None:
        raise InputError("--plot compares tree sizes, so it does not go with --budget")
    if args.step_times and not args.engine:
        raise InputError(f"--step-times needs an --engine: {', '.join(ENGINES)}")
    check_int("--draft-steps", args.draft_steps, 1, MAX_NODES - 1)
    if args.concurrency and not args.step_times:
        raise InputError("--concurrency needs --step-times; without them, use --batch")
    _check_own_drafter(args)


def _check_own_drafter(args: argparse.Namespace) -> None:
    if shares := args.draft_acceptance:
        if args.draft_model:
            raise InputError("--draft-acceptance and --draft-model do not go together")
        if not args.step_times or ENGINES[args.engine].packs:
            raise InputError("--draft-acceptance needs --step-times, and --engine vllm or sglang")
        check_int("the number of --draft-acceptance's shares", len(shares), 1, MAX_NODES - 1)
        if not all(before >= share for before, share in pairwise([1, *shares, 0])):
            raise InputError(
                "--draft-acceptance takes shares of all steps, from 1 down to 0, and none can be "
                f"above the one before it: {' '.join(map(str, shares))}"
            )
    if args.draft_seconds is not None:
        if not (args.step_times and (shares or args.draft_model)):
            raise InputError(
                "--draft-seconds needs --step-times, and --draft-model or --draft-acceptance"
            )
        if not 0 <= args.draft_seconds < math.inf:
            raise InputError(f"--draft-seconds must be 0 or more, not {args.draft_seconds}")
