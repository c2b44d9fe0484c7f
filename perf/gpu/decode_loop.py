"""The whole decode step around a toy model: the workload of `make profile` and of the GPU tests."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import torch

import draftgram as dg

PARAMS = dg.SamplingParams(top_k=50, top_p=0.9)
_MODEL_STATES = 251


class DecodeLoop:
    """The model's next token depends on the last alone, so its text repeats and drafts succeed."""

    def __init__(
        self,
        device: str | torch.device,
        vocab_size: int,
        batch: int,
        *,
        nodes: int = 16,
        max_context: int = 1024,
        tokenizer: Any = None,
        **drafter_options: Any,
    ) -> None:
        self.drafter = dg.Drafter(
            vocab_size, batch, max_context, nodes, device=device, **drafter_options
        )
        self.sampler = dg.Sampler(vocab_size, batch, nodes, tokenizer, device, seed=0)
        self.device = device = self.drafter.device
        self.slots = torch.arange(batch, dtype=torch.int32, device=device)
        self._rng = np.random.default_rng(0)
        self._likely = self._rng.integers(vocab_size, size=(_MODEL_STATES, 3))
        table = self._rng.standard_normal((_MODEL_STATES, vocab_size), dtype=np.float32)
        np.put_along_axis(table, self._likely, np.log(vocab_size) + np.array([4, 2, 1]), axis=1)
        self._table = torch.from_numpy(table).to(device)
        self._states = torch.zeros(batch * nodes, dtype=torch.int32, device=device)
        self._logits = torch.zeros(batch * nodes, vocab_size, device=device)

    def texts(self, count: int, length: int) -> list[list[int]]:
        """What the model might write, with a stray token now and then."""
        tokens = self._rng.integers(self.drafter.vocab_size, size=(length, count))
        ranks = self._rng.choice(4, size=tokens.shape, p=(0.8, 0.11, 0.04, 0.05))
        for i in range(1, length):
            likely = self._likely[tokens[i - 1] % _MODEL_STATES, ranks[i] % 3]
            tokens[i] = np.where(ranks[i] < 3, likely, tokens[i])
        return tokens.T.tolist()

    def admit(self, slot: int, prompt: list[int], params: dg.SamplingParams) -> None:
        self.drafter.add_request(slot, prompt)
        self.sampler.add_request(slot, prompt, params)

    def forward(self, tree: dg.DraftTree) -> torch.Tensor:
        """Allocates nothing."""
        cells = tree.tokens.numel()
        states = torch.remainder(tree.tokens.view(-1), _MODEL_STATES, out=self._states[:cells])
        logits = torch.index_select(self._table, 0, states, out=self._logits[:cells])
        return logits.view(*tree.tokens.shape, self.drafter.vocab_size)

    def finish_step(self, slots: torch.Tensor, tree: dg.DraftTree) -> dg.SampleOutput:
        out = self.sampler.verify(slots, tree, self.forward(tree))
        self.drafter.commit(slots, out.tokens, out.counts)
        return out

    def step(
        self, rows: int | None = None, **propose_options: Any
    ) -> tuple[dg.DraftTree, dg.SampleOutput]:
        slots = self.slots[:rows]
        tree = self.drafter.propose(slots, **propose_options)
        self.sampler.prepare(slots, tree)
        return tree, self.finish_step(slots, tree)

    def close(self) -> None:
        self.drafter.close()
        self.sampler.close()


def add_options(parser: argparse.ArgumentParser, *, batch: int, corpus_tokens: int) -> None:
    parser.add_argument("--batch", type=int, default=batch)
    parser.add_argument("--nodes", type=int, default=16)
    parser.add_argument("--context", type=int, default=8192, help="tokens in each prompt")
    parser.add_argument("--corpus-tokens", type=int, default=corpus_tokens)
    parser.add_argument("--vocab-size", type=int, default=128_256)


def busy_loop(options: argparse.Namespace, device: str, steps: int, **more: Any) -> DecodeLoop:
    """A loop with a corpus, and every slot in use with room for `steps` steps."""
    room = options.context + steps * options.nodes
    loop = DecodeLoop(
        device, options.vocab_size, options.batch, nodes=options.nodes, max_context=room, **more
    )
    if documents := options.corpus_tokens // 1000:
        loop.drafter.corpora.add("corpus", loop.texts(documents, 1000))
    for slot, prompt in enumerate(loop.texts(options.batch, options.context)):
        loop.admit(slot, prompt, PARAMS)
    return loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser, batch=32, corpus_tokens=10_000_000)
    parser.add_argument("--steps", type=int, default=20, help="steps to record, after as many")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    loop = busy_loop(options, options.device, 2 * options.steps)
    for _ in range(options.steps):
        loop.step()
    on_gpu = loop.device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize(loop.device)
        torch.cuda.profiler.start()
    for _ in range(options.steps):
        _, out = loop.step()
    print(f"{out.counts.float().mean().item():.2f} tokens a request in the last step")
    if on_gpu:
        torch.cuda.profiler.stop()
    loop.close()


if __name__ == "__main__":
    main()
