"""A continuous-batching engine in miniature, with CUDA graphs and an overlapped scheduler.

On a CPU the same calls run without graphs. docs/integrations/engine-guide.md explains the loop.
"""

from collections import deque
from dataclasses import dataclass, field

import torch

import draftgram as dg

MAX_CONTEXT = 512
GUESSES = 8


@dataclass
class Request:
    prompt: list[int]
    params: dg.SamplingParams
    output: list[int] = field(default_factory=list)
    status: dg.Status = dg.Status.RUNNING


class ToyModel:
    """Predicts from the last two tokens. Its "KV cache" holds the tokens themselves."""

    def __init__(self, vocab_size, max_requests, device):
        table = torch.randn(61, vocab_size, generator=torch.Generator().manual_seed(0))
        self.table = (8 * table).to(device)
        # Slot -1, which is padding, writes to the spare last row.
        self.cache = torch.zeros(max_requests + 1, MAX_CONTEXT, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(max_requests + 1, dtype=torch.int64, device=device)

    def prefill(self, slot, tokens):
        host = torch.tensor(tokens, dtype=torch.int32, pin_memory=self.cache.is_cuda)
        self.cache[slot, : len(tokens)].copy_(host, non_blocking=True)
        self.lengths[slot].fill_(len(tokens))

    def forward(self, slots, tree):
        """A transformer would use `tree.attention_mask()` and `tree.positions(lengths)`."""
        cached = self.cache[slots, self.lengths[slots] - 1]
        parents = tree.tokens.gather(1, tree.parents.long().clamp(min=0))
        before = torch.where(tree.parents < 0, cached[:, None], parents)
        return self.table[(7 * before + tree.tokens) % len(self.table)]

    def keep(self, slots, tree, out):
        """Appends the accepted path. What is written past a row's count is overwritten later."""
        path = out.nodes.long().clamp(min=0)
        places = self.lengths[slots, None] + torch.arange(path.shape[1], device=path.device)
        self.cache[slots[:, None], places.clamp(max=MAX_CONTEXT - 1)] = tree.tokens.gather(1, path)
        self.lengths[slots] += out.counts


class Step:
    """The decode step for one batch size: three graphs, with the grammars' calls between them."""

    def __init__(self, drafter, sampler, model, rows):
        self.drafter, self.sampler, self.model = drafter, sampler, model
        # Padding changes nothing, so it can warm up and capture.
        self.slots = torch.full((rows,), -1, device=drafter.device)
        self.guess_probs = torch.empty(rows, drafter.max_nodes, GUESSES, device=drafter.device)
        self.guesses = torch.empty_like(self.guess_probs, dtype=torch.int32)
        self.phases = [self.draft, self.forward, self.verify]
        self.run([])
        if drafter.device.type == "cuda":
            self.phases = [self.captured(phase) for phase in self.phases]

    def draft(self):
        self.tree = self.drafter.propose(self.slots)

    def forward(self):
        self.logits = self.model.forward(self.slots, self.tree)

    def verify(self):
        self.out = self.sampler.verify(
            self.slots,
            self.tree,
            self.logits,
            guesses=self.guesses,
            guess_probs=self.guess_probs,
            all_rows=True,
        )
        self.drafter.commit(self.slots, self.out.tokens, self.out.counts, defer_learning=True)
        self.drafter.recycle(self.tree, self.guesses, self.guess_probs)
        self.model.keep(self.slots, self.tree, self.out)

    @staticmethod
    def captured(phase):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            phase()
        return graph.replay

    def run(self, slots):
        """Queues the step, and returns a function that waits for its results."""
        on_gpu = self.slots.is_cuda
        padded = slots + [-1] * (len(self.slots) - len(slots))
        self.slots.copy_(torch.tensor(padded, pin_memory=on_gpu), non_blocking=True)
        draft, forward, verify = self.phases
        self.drafter.sync()
        draft()
        self.sampler.prepare(self.slots, self.tree, host_slots=padded)
        forward()
        self.sampler.wait_masks()
        verify()
        # Queued on the same stream, so the next step cannot overwrite `out` first.
        fields = self.out.tokens, self.out.counts, self.out.status
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in fields]
        copied = torch.cuda.current_stream().record_event() if on_gpu else None

        def results():
            if copied is not None:
                copied.synchronize()
            return zip(*(copy[: len(slots)].tolist() for copy in copies), strict=True)

        return results


class Engine:
    def __init__(self, vocab_size, batch_sizes=(1, 2, 4), nodes=8, tokenizer=None, device=None):
        slots = max(batch_sizes)
        self.drafter = dg.Drafter(vocab_size, slots, MAX_CONTEXT, nodes, device=device)
        self.sampler = dg.Sampler(vocab_size, slots, nodes, tokenizer, device)
        self.model = ToyModel(vocab_size, slots, self.drafter.device)
        self.steps = {
            rows: Step(self.drafter, self.sampler, self.model, rows) for rows in batch_sizes
        }
        self.free, self.running = list(range(slots)), {}

    def serve(self, requests):
        """Runs the requests to their end. Returns the number of steps."""
        waiting, in_flight, steps = deque(requests), deque(), 0
        while waiting or self.running or in_flight:
            while waiting and self.free:
                self.admit(waiting.popleft())
            if self.running:
                step = self.steps[min(rows for rows in self.steps if rows >= len(self.running))]
                in_flight.append((dict(self.running), step.run(list(self.running))))
                steps += 1
            # The device works on the new step while the host reads the one before.
            if len(in_flight) > 1 or not self.running:
                self.collect(*in_flight.popleft())
        return steps

    def admit(self, request):
        slot = self.free.pop()
        self.drafter.add_request(slot, request.prompt)
        self.sampler.add_request(slot, request.prompt, request.params)
        self.model.prefill(slot, request.prompt[:-1])  # The last token is the first tree's root.
        self.running[slot] = request

    def collect(self, batch, results):
        for (slot, request), (tokens, count, status) in zip(batch.items(), results(), strict=True):
            if request.status != dg.Status.RUNNING:
                continue  # The step past its end. The slot may have a new request by now.
            request.output += tokens[:count]
            request.status = dg.Status(status)
            if request.status != dg.Status.RUNNING:
                self.drafter.finish_request(slot)
                self.sampler.finish_request(slot)
                del self.running[slot]
                self.free.append(slot)

    def close(self):
        self.drafter.close()
        self.sampler.close()


def main():
    for nodes in (1, 8):
        requests = [
            Request([1, 2 + i], dg.SamplingParams(seed=i, max_tokens=40 + 9 * i)) for i in range(10)
        ]
        engine = Engine(vocab_size=1000, nodes=nodes)
        steps = engine.serve(requests)
        engine.close()
        print(f"{nodes} nodes: {sum(len(r.output) for r in requests)} tokens in {steps} steps")


if __name__ == "__main__":
    main()
