"""`draftgram replay`: tells what drafting would gain on recorded traffic."""

from __future__ import annotations

import argparse
import contextlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from tqdm import tqdm

from draftgram import CostCurve, Drafter, Sampler
from draftgram.cli.inputs import load_corpora, load_tokenizer, reader_options
from draftgram.cli.replay_options import add_replay_options, check_replay_options
from draftgram.corpus.readers.records import UnfitRecord
from draftgram.kernels.errors import InputError, printable
from draftgram.kernels.runtime.device import resolve_device
from draftgram.replay import plot
from draftgram.replay.engines import ENGINES
from draftgram.replay.estimate import Estimator, OwnDrafter
from draftgram.replay.grammar import HINT_MODES, GrammarGuide
from draftgram.replay.outcomes import (
    Outcome,
    count_tokens,
    split,
    steps_of,
    tokens_per_step,
    warm_part,
)
from draftgram.replay.overlap import count_held
from draftgram.replay.players import DrafterPlayer, OtherDrafter
from draftgram.replay.report import describe_estimates, describe_replay, doubts
from draftgram.replay.run import Replay
from draftgram.replay.sample import Sample
from draftgram.replay.spool import Spool
from draftgram.replay.step_times import StepTimes
from draftgram.replay.trace import Log

_CONCURRENCIES = (1, 8, 32)
_PLOTTED_NODES = (2, 4, 8, 16, 32, 64)
_PARTS_OF_THE_LOG = 8
_SAMPLED_TOKENS = 24_000
# tqdm then draws only on a terminal, and clears its line for the report.
_BAR: dict[str, Any] = {"disable": None, "leave": False}


def register(commands: argparse._SubParsersAction[Any]) -> None:
    summary = "estimate the gain on your own logs, without running the model"
    parser = commands.add_parser("replay", help=summary, description=summary.capitalize() + ".")
    parser.set_defaults(run=_run)
    add_replay_options(parser)


def _run(args: argparse.Namespace) -> int:
    check_replay_options(args)
    figure = args.plot and plot.new_figure(args.plot)
    times = args.step_times and StepTimes.read(args.step_times)
    for path in (*args.logs, *args.corpus):
        path.stat()
    tokenizer = load_tokenizer(args.tokenizer)
    reader = Log(args.logs, tokenizer, as_chat=args.as_chat, **reader_options(args))
    try:
        log = Spool(reader)
    except UnfitRecord as error:
        # A file that is no log is a wrong argument, and has that exit status.
        raise InputError(str(error)) from None
    with contextlib.closing(log):
        if (args.grammar or args.hints) and not log.has_schema:
            raise InputError('--grammar needs records with a "schema", and the log has none')
        players = _Players(args, tokenizer, log)
        with players.open(args.batch, args.nodes, budget=args.budget) as player:
            player.calibrates = bool(figure)
            report, outcomes = _measure(player, log, args.batch)
        report["skipped"] = dict(reader.skipped.most_common())
        report["approximated"] = dict(reader.approximated.most_common())
        if not args.json:
            _print(describe_replay(report))
        sample = Sample(log, outcomes, _SAMPLED_TOKENS)
        if times:
            report |= _estimate(args, players, sample, times)
            if not args.json:
                _print(describe_estimates(report))
        if args.json:
            _print([json.dumps(report, indent=1)])
        for doubt in doubts(report):
            warnings.warn(doubt, stacklevel=1)
        if figure:
            by_nodes = {}
            sizes = [] if report.get("estimates") else sorted({*_PLOTTED_NODES, args.nodes})
            for nodes in _progress(sizes, "Sizes of draft"):
                with players.open(args.batch, nodes) as other:
                    played = sample.play(other, args.batch, other.remember)
                by_nodes[nodes] = tokens_per_step(played)
            plot.draw(figure, report, player.calibration, by_nodes, sample.is_whole(args.batch))
            figure.suptitle(printable(args.logs[0].name), parse_math=False)
            figure.savefig(args.plot, dpi=120)
    return 0


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)


def _progress(values: Sequence[int], name: str) -> Iterable[int]:
    return tqdm(values, name, unit="replay", **_BAR) if values else ()


@dataclass
class _Players:
    """Makes a fresh drafter, as the options describe it, for each pass over the log."""

    args: argparse.Namespace
    tokenizer: Any
    log: Spool

    @contextlib.contextmanager
    def open(
        self,
        batch: int,
        nodes: int,
        *,
        chain: bool = False,
        cost: Callable[[int], CostCurve] | None = None,
        budget: float | None = None,
    ) -> Iterator[DrafterPlayer]:
        args, tokenizer = self.args, self.tokenizer
        # A model's vocabulary may be wider than its tokenizer's, and logs of ids show that.
        vocab_size = max(*tokenizer.get_vocab().values(), self.log.largest_id) + 1
        with contextlib.ExitStack() as stack:
            drafter = Drafter(
                vocab_size,
                max_requests=min(batch, self.log.conversations),
                max_context=self.log.longest,
                max_prediction=self.log.longest_prediction,
                max_nodes=nodes,
                chain=chain or args.chain or (args.engine and ENGINES[args.engine].chain),
                max_corpus_tokens=1 << 48,
                device=args.device,
                tokenizer=tokenizer,
            )
            load_corpora(stack.enter_context(drafter), args.corpus)
            guide = None
            if args.grammar or args.hints:
                sampler = Sampler(
                    vocab_size, drafter.max_requests, nodes, tokenizer, drafter.device
                )
                guide = GrammarGuide(stack.enter_context(sampler), args.hints or HINT_MODES[0])
            other = self._assistant(drafter) if args.draft_model else None
            yield DrafterPlayer(drafter, budget, cost, guide, other)

    def _assistant(self, drafter: Drafter) -> OtherDrafter:
        from draftgram.integrations.transformers.drafts.replayed import ReplayedAssistant

        sizes = drafter.vocab_size, drafter.max_requests
        return ReplayedAssistant(self._draft_model, *sizes, self.args.draft_steps)

    @cached_property
    def _draft_model(self) -> Any:
        from draftgram.cli.models import load_model

        return load_model(self.args.draft_model, None, resolve_device(self.args.device))


def _measure(player: DrafterPlayer, log: Spool, batch: int) -> tuple[dict[str, Any], list[Outcome]]:
    replay, batch_steps = Replay(player, log, batch), 0
    with tqdm(desc="Replay", total=log.tokens, unit="token", unit_scale=True, **_BAR) as bar:
        for gained in iter(replay.step, 0):
            bar.update(gained)
            batch_steps += 1
    steps = steps_of(replay.outcomes, batch)
    parts = split(steps, _PARTS_OF_THE_LOG)
    report: dict[str, Any] = {
        "tokens_per_step": replay.tokens_per_step,
        "warm_tokens_per_step": tokens_per_step(warm_part(steps)),
        "along_the_log": [
            {"until_token": end, "tokens_per_step": tokens_per_step(part)}
            for end, part in zip(accumulate(map(count_tokens, parts)), parts, strict=True)
        ],
        "predicted_tokens_per_step": player.predicted_tokens / replay.steps,
        "nodes_per_step": replay.nodes / replay.steps,
        "requests": replay.requests,
        "prompt_tokens": log.prompt_tokens,
        "tokens": replay.tokens,
        "steps": replay.steps,
        "drafting_seconds_per_step": player.seconds / batch_steps,
        "device": str(player.drafter.device),
        "sources": player.drafter.stats(),
    }
    if player.guide:
        report["refused_schemas"] = player.guide.refused_schemas
        report["refused_responses"] = player.guide.refused_responses
    if player.drafter.corpora.list():
        held = count_held(player.drafter, log.sample)
        report["corpus_overlap"] = {"held": held, "sampled": len(log.sample)}
    return report, replay.outcomes


def _estimate(
    args: argparse.Namespace, players: _Players, sample: Sample, times: StepTimes
) -> dict[str, Any]:
    own = OwnDrafter()
    if shares := args.draft_acceptance:
        own = OwnDrafter(len(shares), args.draft_seconds or 0, 1 + sum(shares))
    elif args.draft_model:
        own = OwnDrafter(args.draft_steps, args.draft_seconds or 0, None)
    estimator = Estimator(sample, players.open, ENGINES[args.engine], times, own)
    asked = sorted(set(args.concurrency or _CONCURRENCIES))
    filled = [concurrency for concurrency in asked if concurrency <= players.log.conversations]
    return {
        "engine": args.engine,
        "estimates": estimator.estimate(filled, _progress) if filled else [],
        "unfilled_concurrencies": asked[len(filled) :],
        "assumptions": list(estimator.assumptions()),
    }
