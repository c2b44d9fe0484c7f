"""Launches the Triton sampling kernels: plan, then scan and pick for each wave, report, and walk.

A wave samples its nodes all at once, and the path is read off afterwards. Walking first would read
fewer rows, but one after another, and the batch would wait for its longest path.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from itertools import pairwise
from operator import itemgetter

import torch

from draftgram.kernels.runtime.triton_kernel import Binary, TritonKernel
from draftgram.kernels.sampling.output import SampleOutput
from draftgram.kernels.sampling.state import BLOCK, LOGIT_KINDS, SampleState, Step
from draftgram.kernels.triton.entry_point import entry_point
from draftgram.kernels.triton.operands import index_operand
from draftgram.kernels.triton.sampling.jobs import JOB_WORDS, WARPS, scratch_words
from draftgram.kernels.triton.sampling.pick import pick_tokens
from draftgram.kernels.triton.sampling.plan import (
    ALL_NODES,
    NO_NODES,
    SAMPLED_NODES,
    Indices,
    Logits,
    MaskTable,
    Tables,
    plan_jobs,
)
from draftgram.kernels.triton.sampling.report import report_nodes
from draftgram.kernels.triton.sampling.scan import SCAN_BLOCKS, SCAN_WARPS, scan_logits
from draftgram.kernels.triton.sampling.walk import walk_trees


class _JobKernel(TritonKernel):
    """A kernel with one program a job. With 128 registers, a multiprocessor holds two of them."""

    def __init__(self, function: object) -> None:
        super().__init__(function, num_warps=WARPS.value, maxnreg=128)

    def _compile(self, arch: int) -> Binary:
        if arch >= 90:
            return super()._compile(arch)
        # Code for older GPUs needs a few registers more, and would spill.
        return TritonKernel(self.function, num_warps=WARPS.value, maxnreg=192)._compile(arch)


# Left to itself, ptxas spills a few words to reach the next step of occupancy.
PLAN = TritonKernel(entry_point(plan_jobs), num_warps=2, maxnreg=96)
SCAN = TritonKernel(scan_logits, num_warps=SCAN_WARPS.value, maxnreg=80)
PICK = _JobKernel(pick_tokens)
REPORT = _JobKernel(report_nodes)
WALK = TritonKernel(walk_trees, num_warps=1)

WAVE_ENDS = (2, 6, 16)
"""Trees list their likeliest nodes first, so these few settle whether most others are reached."""
JOBS_WORTH_A_WAVE = 192
"""A further wave costs about as much time as reading this many rows of logits."""

_ABSENT = Indices(0, 0, 0)
_OUTPUTS = [(field, f"out_{field}") for field in SampleOutput.__slots__]


def waves(rows: int, width: int) -> Iterable[tuple[int, int]]:
    """The nodes at which each wave starts and ends."""
    ends = [end for end in WAVE_ENDS if rows * (width - end) >= JOBS_WORTH_A_WAVE]
    return pairwise([0, *ends, width])


class TritonSampling:
    """Only the plan sees a step's input. The other kernels take their arguments by name."""

    def __init__(self, state: SampleState) -> None:
        device, max_requests = state.slot_states.device, state.slot_states.shape[0]
        self._parts: int = -(-state.token_count // (BLOCK * SCAN_BLOCKS.value))
        area: int = (self._parts + 1) * SCAN_BLOCKS.value
        count = max_requests * state.max_nodes
        jobs = torch.empty((count, JOB_WORDS.value), dtype=torch.int64, device=device)
        scratch = torch.empty((count, scratch_words(area)), dtype=torch.int32, device=device)
        self._buffers = (state, jobs, scratch)
        self.nbytes = jobs.nbytes + scratch.nbytes
        self._arguments = {
            "jobs": jobs.data_ptr(),
            "scratch": scratch.data_ptr(),
            "area": area,
            "token_count": state.token_count,
        }
        addresses = jobs.data_ptr(), state.slot_states.data_ptr(), state.marks.data_ptr()
        self._tables = Tables(
            *addresses, state.vocab_size, state.token_count, max_requests, state.max_nodes
        )
        self._launch_plan = PLAN.on(device)
        self._scan, self._pick, self._report, self._walk = (
            _launcher(kernel, device, self._arguments) for kernel in (SCAN, PICK, REPORT, WALK)
        )

    def run(self, step: Step) -> None:
        rows, width = step.out.tokens.shape
        self._plan(step, rows, width)
        self._bind_output(step)
        all_rows = step.guesses is not None and step.guesses.all_rows
        for start, end in ((0, width),) if all_rows else waves(rows, width):
            self._arguments["wave_start"], self._arguments["wave_end"] = start, end
            self._scan(self._parts, end - start, rows)
            self._pick(end - start, rows)
        if step.guesses or step.may_want_logprobs:
            self._report(width, rows, 2 if step.guesses else 1)
        self._walk(rows)

    def _plan(self, step: Step, rows: int, width: int) -> None:
        tree, logits = step.tree, step.logits
        tokens = parents = sizes = _ABSENT
        if tree is not None:
            tokens, parents, sizes = map(_indices, (tree.tokens, tree.parents, tree.sizes))
        offsets = _ABSENT if step.row_offsets is None else _indices(step.row_offsets)
        masks, guessed = MaskTable(), NO_NODES
        if step.masks is not None:
            table = step.masks.table
            masks = MaskTable(table.data_ptr(), step.masks.rows.data_ptr(), table.shape[0])
        if step.guesses is not None:
            guessed = ALL_NODES if step.guesses.all_rows else SAMPLED_NODES
        kind, shape = LOGIT_KINDS[logits.dtype], logits.shape
        self._launch_plan(
            (rows,), *self._tables, *_indices(step.slots), *tokens, *parents, *sizes, *offsets,
            *Logits(logits.data_ptr(), kind, shape[0], shape[-1], *step.logit_strides), *masks,
            width, guessed.value, step.out.status.data_ptr(),
        )  # fmt: skip

    def _bind_output(self, step: Step) -> None:
        named, out, guesses = self._arguments, step.out, step.guesses
        for field, name in _OUTPUTS:
            named[name] = getattr(out, field).data_ptr()
        _, named["width"], named["out_top"] = out.top_tokens.shape
        named["out_stride"] = out.tokens.stride(0)
        if guesses is None:
            named.update(guesses=0, guess_probs=0, guess_count=0)
        else:
            named.update(
                guesses=guesses.tokens.data_ptr(),
                guess_probs=0 if guesses.probs is None else guesses.probs.data_ptr(),
                guess_count=guesses.tokens.shape[2],
            )


def _indices(tensor: torch.Tensor) -> Indices:
    return Indices(*index_operand(tensor))


def _launcher(
    kernel: TritonKernel, device: torch.device, arguments: dict[str, int]
) -> Callable[..., None]:
    """Compiles the kernel. The result takes the grid's sizes, and the arguments as they stand."""
    launch = kernel.on(device)
    select = itemgetter(*inspect.signature(kernel.function.fn).parameters)
    return lambda *grid: launch(grid, *select(arguments))
