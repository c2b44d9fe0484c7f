"""Tokens per step of a draft model's sampled guesses: alone, and kept and continued by n-grams.

    python -m perf.benchmarks.sampled [--prompts FILE] [--temperature 0.8] [--out FILE]

The target model samples each answer once. Say that it wrote a token with chance p, to which the
draft model gives q. Then the ratio test had accepted that token as a guess with chance
min(1, q / p), and had otherwise refused one drawn from the excess of q over p. So drafts can be
replayed along the text with their exact law. Each replay starts cold, with one row.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import draftgram as dg
from draftgram.kernels.runtime.device import resolve_device
from draftgram.replay.run import Admission, Replay, Tokens
from draftgram.replay.trace import Conversation, Request
from perf.benchmarks.merging import KeepingPlayer, Switch
from perf.benchmarks.prompts import CODE_EDITS, FREE_FORM, JSON, SUMMARIES
from perf.timer import write_results
from perf.workloads import TOKENIZER, json_lines

# The guesses, and the drafts of the continued chain.
SHAPES = (3, 8), (7, 15)
_BATCH = 6


class Answer(NamedTuple):
    prompt: list[int]
    response: list[int]
    chances: list[float]
    """That each token of the response was a guess."""
    refused: list[int]
    """The guess, if it was not."""


class SampledDrafter:
    """A chain ends at its first refused guess, since nothing after that can count."""

    def __init__(self, answers: Sequence[Answer], depth: int, seed: int) -> None:
        self._answers, self._depth = iter(answers), depth
        self._rng = np.random.default_rng(seed)

    def admit(self, slot: int, admission: Admission) -> None:
        answer = next(self._answers)
        self._start = len(answer.prompt)
        self._is_right = self._rng.random(len(answer.chances)) < answer.chances
        self._guesses = np.where(self._is_right, answer.response, answer.refused).tolist()

    def draft(self, slots: list[int], contexts: list[Tokens]) -> dg.DraftTree:
        (context,) = contexts
        chain = [int(context[-1])]
        for place in range(len(context) - self._start, len(self._guesses))[: self._depth]:
            chain.append(self._guesses[place])
            if not self._is_right[place]:
                break
        parents = torch.arange(-1, len(chain) - 1)[None]
        return dg.DraftTree(torch.tensor([chain]), parents, None, torch.tensor([len(chain)]))


@torch.inference_mode()
def record(
    target: Any, draft: Any, prompts: list[list[int]], args: argparse.Namespace
) -> Iterator[Answer]:
    """Answers one batch."""
    width, stop = max(map(len, prompts)), target.config.eos_token_id
    ids = torch.tensor([[stop] * (width - len(p)) + p for p in prompts], device=target.device)
    mask = ids.new_tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
    sampled = target.generate(
        ids,
        attention_mask=mask,
        do_sample=True,
        temperature=args.temperature,
        top_k=0,
        top_p=1.0,
        max_new_tokens=args.max_tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    for row, prompt in enumerate(prompts):
        response = sampled.sequences[row, width:].tolist()
        response = response[: response.index(stop) + 1] if stop in response else response
        text, count = ids.new_tensor([prompt + response[:-1]]), len(response)
        wanted = torch.stack([logits[row] for logits in sampled.logits[:count]])
        guessed = draft(text, logits_to_keep=count, use_cache=False).logits[0]
        p, q = ((logits.double() / args.temperature).softmax(-1) for logits in (wanted, guessed))
        # Where the two models agree, no guess is ever refused, and any token will do.
        refused = torch.multinomial((q - p).clamp(min=1e-300), 1)[:, 0]
        chances = (q / p)[range(count), response].clamp(max=1)
        yield Answer(prompt, response, chances.tolist(), refused.tolist())


def measure(answers: list[Answer], vocab_size: int, seeds: int) -> dict[str, dict[str, float]]:
    played = [
        Conversation([Request(np.array(a.prompt, np.int32), a.response)], None) for a in answers
    ]
    longest = max(len(answer.prompt) + len(answer.response) for answer in answers)

    def alone(depth: int, seed: int) -> float:
        player = Switch(SampledDrafter(answers, depth, seed), None)
        return Replay(player, played, 1).run().tokens_per_step

    def continued(depth: int, drafts: int, seed: int) -> float:
        with dg.Drafter(vocab_size, 1, longest, 1 + drafts, True, device="cpu") as drafter:
            player = KeepingPlayer(drafter, other=SampledDrafter(answers, depth, seed))
            return Replay(player, played, 1).run().tokens_per_step

    return {
        f"{depth} guesses, chain of {drafts}": {
            "alone": round(mean(alone(depth, seed) for seed in range(seeds)), 4),
            "continued": round(mean(continued(depth, drafts, seed) for seed in range(seeds)), 4),
        }
        for depth, drafts in SHAPES
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--draft-model", default=TOKENIZER)
    add("--device")
    add("--prompts", type=Path, metavar="FILE", help='lines of {"prompt"}, in place of our own')
    add("--max-tokens", type=int, default=96)
    add("--temperature", type=float, default=0.8)
    add("--seeds", type=int, default=10, help="replays of each setting")
    add("--out", type=Path, metavar="FILE")
    args = parser.parse_args(arguments)
    if args.temperature <= 0:
        parser.error("--temperature must be above 0")

    texts = [*FREE_FORM, *CODE_EDITS, *JSON, *SUMMARIES]
    if args.prompts:
        texts = [line["prompt"] for line in json_lines(args.prompts)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = AutoTokenizer.from_pretrained(args.model).apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False
    )
    device = resolve_device(args.device)
    target, draft = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        for name in (args.model, args.draft_model)
    )
    torch.manual_seed(0)
    # Prompts of like length share a batch, and are then replayed in their own order.
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    answered = {}
    for first in range(0, len(order), _BATCH):
        batch = order[first : first + _BATCH]
        answered |= zip(
            batch, record(target, draft, [prompts[i] for i in batch], args), strict=True
        )
    answers = [answered[index] for index in range(len(prompts))]

    gains = measure(answers, target.config.vocab_size, args.seeds)
    for shape, gain in gains.items():
        print(f"{shape:24} alone {gain['alone']:.3f}  continued {gain['continued']:.3f}")
    if args.out:
        names = "model", "draft_model", "temperature", "seeds"
        settings = {name: getattr(args, name) for name in names}
        settings["prompts"] = args.prompts.name if args.prompts else "own"
        tokens = sum(len(answer.response) for answer in answers)
        write_results(args.out, {**settings, "tokens": tokens, "tokens_per_step": gains})


if __name__ == "__main__":
    main()
