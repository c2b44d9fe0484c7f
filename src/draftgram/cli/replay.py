"""`draftgram replay`: tells what drafting would gain on recorded traffic."""

from __future__ import annotations

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from draftgram import Drafter, Sampler
from draftgram.cli.inputs import add_corpus_option, load_corpora, load_tokenizer
from draftgram.kernels.checks import check_int
from draftgram.kernels.errors import InputError
from draftgram.kernels.limits import MAX_NODES, MAX_REQUESTS
from draftgram.replay import plot
from draftgram.replay.grammar import HINT_MODES, GrammarGuide
from draftgram.replay.run import Tally, replay
from draftgram.replay.trace import Conversation, read_trace

_PLOTTED_NODES = (2, 4, 8, 16, 32, 64)


def register(commands: argparse._SubParsersAction[Any]) -> None:
    summary = "measure tokens per step on recorded traffic, without a model"
    parser = commands.add_parser("replay", help=summary, description=summary.capitalize() + ".")
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add(
        "trace",
        type=Path,
        metavar="TRACE",
        help='JSON Lines: {"turns": [{"prompt": "...", "response": "..."}], "schema": {...}}',
    )
    add("--tokenizer", required=True, metavar="NAME", help="a Hugging Face name, or a folder")
    add_corpus_option(add)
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
    add("--plot", type=Path, metavar="FILE", help="also replay other tree sizes, and draw them")


def _run(args: argparse.Namespace) -> int:
    check_int("--nodes", args.nodes, 1, MAX_NODES)
    check_int("--batch", args.batch, 1, MAX_REQUESTS)
    if args.budget is not None and not 1 <= args.budget <= args.nodes:
        raise InputError(f"--budget must be from 1 to --nodes ({args.nodes}), not {args.budget}")
    if args.plot and args.budget is not None:
        raise InputError("--plot compares tree sizes, so it does not go with --budget")
    figure = args.plot and plot.new_figure(args.plot)
    for path in (args.trace, *args.corpus):
        path.stat()
    tokenizer = load_tokenizer(args.tokenizer)
    conversations = read_trace(args.trace, tokenizer)
    if (args.grammar or args.hints) and all(c.schema is None for c in conversations):
        raise InputError(f'--grammar needs records with a "schema", and {args.trace} has none')

    tally, report = _measure(args, conversations, tokenizer, args.nodes, args.budget)
    print(json.dumps(report, indent=1) if args.json else _describe(report), flush=True)
    if figure:
        by_nodes = {
            nodes: _measure(args, conversations, tokenizer, nodes, None)[0]
            for nodes in _PLOTTED_NODES
            if nodes != args.nodes
        }
        plot.draw(figure, by_nodes | {args.nodes: tally}, args.nodes, report["sources"])
        figure.suptitle(args.trace.name)
        figure.savefig(args.plot, dpi=120)
    return 0


def _measure(
    args: argparse.Namespace,
    conversations: list[Conversation],
    tokenizer: Any,
    nodes: int,
    budget: float | None,
) -> tuple[Tally, dict[str, Any]]:
    vocab_size = max(tokenizer.get_vocab().values()) + 1
    longest = max(len(r.prompt) + len(r.response) for c in conversations for r in c.requests)
    with contextlib.ExitStack() as stack:
        drafter = stack.enter_context(
            Drafter(
                vocab_size,
                args.batch,
                longest,
                nodes,
                args.chain,
                1 << 48,
                args.device,
                tokenizer=tokenizer,
            )
        )
        load_corpora(drafter, args.corpus)
        guide = None
        if args.grammar or args.hints:
            sampler = Sampler(vocab_size, args.batch, nodes, tokenizer, drafter.device)
            stack.callback(sampler.close)
            guide = GrammarGuide(sampler, args.hints or HINT_MODES[0])
        tally = replay(drafter, conversations, nodes_per_request=budget, guide=guide)
        report = {
            "tokens_per_step": tally.tokens_per_step,
            "predicted_tokens_per_step": tally.predicted_tokens / tally.steps,
            "nodes_per_step": tally.nodes / tally.steps,
            "requests": tally.requests,
            "tokens": tally.tokens,
            "steps": tally.steps,
            "sources": drafter.stats(),
        }
    if guide:
        report["refused_schemas"] = guide.refused_schemas
        report["refused_responses"] = guide.refused_responses
    return tally, report


def _describe(report: dict[str, Any]) -> str:
    lines = [
        "{tokens_per_step:.3f} tokens per step (predicted: {predicted_tokens_per_step:.3f}), "
        "with {nodes_per_step:.1f} nodes".format(**report),
        "{requests:,} requests, {tokens:,} tokens, {steps:,} steps".format(**report),
    ]
    lines += [
        f"  {source:8}{counts['accepted']:>11,} of {counts['offered']:,} drafts accepted"
        for source, counts in report["sources"].items()
        if counts["offered"]
    ]
    if report.get("refused_schemas") or report.get("refused_responses"):
        lines.append(
            "without a grammar: {refused_schemas} requests whose schema did not compile, "
            "and the rest of {refused_responses} responses that broke theirs".format(**report)
        )
    return "\n".join(lines)
