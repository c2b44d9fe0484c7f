"""Launches csrc/drafting/propose.cu and csrc/drafting/trim.cu."""

from __future__ import annotations

import torch

from draftgram.kernels.checks import check_buffer, check_int, check_tensor
from draftgram.kernels.drafting.state import DrafterState, check_rows
from draftgram.kernels.errors import InputError
from draftgram.kernels.hints import GrammarHints
from draftgram.kernels.limits import MAX_NODES
from draftgram.kernels.runtime.args import Args, CheckedIndices
from draftgram.kernels.runtime.module import Kernel, load_kernel
from draftgram.kernels.tree import DraftTree

_TREE_DTYPES = {"tokens": torch.int32, "parents": torch.int32, "probs": torch.float32}
_MAX_VIEWS = 1024


class Proposer:
    def __init__(self, state: DrafterState, chain: bool) -> None:
        self._state = state
        self._device = device = state.device
        self._max_requests, self._max_nodes = state.sizes.max_requests, state.sizes.max_nodes
        self._malformed_rows = torch.zeros(1, dtype=torch.int64, device=device)
        self._grow = load_kernel(
            "drafting/propose.cu",
            "propose",
            device,
            state=state.fields,
            training=state.training,
            chain=chain,
            malformed_rows=self._malformed_rows,
        )
        self._trim = load_kernel("drafting/trim.cu", "trim", device, state=state.fields)
        self._slots = CheckedIndices(self._grow.args, "slots")
        self._limits = CheckedIndices(self._grow.args, "limits", "sizes")
        self._trimmed_slots = CheckedIndices(self._trim.args, "slots")
        self._merged = _MergedTrees(self._grow.args.nested["merged"])
        cells = self._max_requests * self._max_nodes
        self._cells = [torch.zeros(cells, dtype=d, device=device) for d in _TREE_DTYPES.values()]
        self._sizes = torch.zeros(self._max_requests, dtype=torch.int32, device=device)
        self.nbytes = sum(buffer.nbytes for buffer in (*self._cells, self._sizes))
        # What the kernel's arguments point to now: setting them is much of a small step's cost.
        self._views: dict[tuple[int, int], DraftTree] = {}
        self._trimmed_tree: DraftTree | None = None
        self._bound_tree: DraftTree | None = None
        self._bound_hints: GrammarHints | None = None

    def __call__(
        self,
        slots: torch.Tensor,
        width: int | None,
        sizes: torch.Tensor | None,
        budget: int | None,
        costs: torch.Tensor | None,
        hints: GrammarHints | None,
        merge: DraftTree | None,
        keep_merged: bool | torch.Tensor,
        out: DraftTree | None,
    ) -> DraftTree:
        rows = self._slots.set(slots, None)[0]
        check_rows(rows, self._max_requests)
        self._merged.set(merge, keep_merged, rows)
        if sizes is None:
            self._limits.clear()
        else:
            self._limits.set(sizes, rows)
        if width is not None:
            width = check_int("width", width, 1, self._max_nodes)
        if budget is not None:
            budget = check_int("budget", budget, 0, 2**31 - 1)
        if out is None:
            tree = self._own_tree(rows, width or self._max_nodes)
        else:
            tree = self._callers_tree(out, rows, width)

        args = self._grow.args
        if hints is not self._bound_hints:
            self._bound_hints = None
            args.set(hints=self._state.hint_fields(None))
            args.set(hints=self._state.hint_fields(hints))
            self._bound_hints = hints
        if tree is not self._bound_tree:
            _bind_tree(self._grow, tree)
            self._bound_tree = tree
        self._grow.launch(rows)

        if budget is not None or costs is not None:
            if tree is not self._trimmed_tree:
                _bind_tree(self._trim, tree)
                self._trimmed_tree = tree
            self._trimmed_slots.set(slots, None)
            self._trim.args.set(
                rows=rows,
                budget=rows * self._max_nodes if budget is None else budget,
                costs=costs,
                cost_count=0 if costs is None else costs.shape[0],
            )
            self._trim.launch(min(rows, 1))
        return tree

    def malformed_rows(self) -> int:
        """How many merged rows have been left out."""
        return int(self._malformed_rows)

    def _own_tree(self, rows: int, width: int) -> DraftTree:
        if (rows, width) not in self._views:
            if len(self._views) == _MAX_VIEWS:
                self._views.clear()
            tokens, parents, probs = (c[: rows * width].view(rows, width) for c in self._cells)
            self._views[rows, width] = DraftTree(tokens, parents, probs, self._sizes[:rows])
        return self._views[rows, width]

    def _callers_tree(self, out: DraftTree, rows: int, width: int | None) -> DraftTree:
        """The first `rows` rows of `out`."""
        if not isinstance(out, DraftTree):
            raise InputError(f"out must be a DraftTree, not {type(out).__name__}")
        check_tensor("out.tokens", out.tokens, (torch.int32,), (None, width), self._device)
        capacity, width = out.tokens.shape
        check_int("the width of out", width, 1, self._max_nodes)
        if capacity < rows:
            raise InputError(f"out has {capacity} rows, but slots has {rows}")
        wanted = {name: (dtype, (capacity, width)) for name, dtype in _TREE_DTYPES.items()}
        parts = []
        for name, (dtype, shape) in (wanted | {"sizes": (torch.int32, (capacity,))}).items():
            part = check_buffer(f"out.{name}", getattr(out, name), dtype, shape, self._device)
            parts.append(part[:rows])
        return DraftTree(*parts)


class _MergedTrees:
    """Points the kernel at another drafter's trees, which it reads in place."""

    def __init__(self, args: Args) -> None:
        self._args = args
        self._tokens, self._parents, self._sizes = (
            CheckedIndices(args, name, f"merge.{name}") for name in ("tokens", "parents", "sizes")
        )

    def set(self, tree: DraftTree | None, keep: bool | torch.Tensor, rows: int) -> None:
        if tree is None:
            if keep is not False:
                raise InputError("keep_merged needs merge, the chains to keep")
            self._tokens.clear()
            return
        if not isinstance(tree, DraftTree):
            raise InputError(f"merge must be a DraftTree, not {type(tree).__name__}")
        width = check_int(
            "the width of merge", self._tokens.set(tree.tokens, rows, None)[1], 1, MAX_NODES
        )
        self._parents.set(tree.parents, rows, width)
        self._sizes.set(tree.sizes, rows)
        probs, strides = tree.probs, (0, 0)
        if probs is not None:
            check_tensor("merge.probs", probs, (torch.float32,), (rows, width), self._args.device)
            strides = probs.stride(0), probs.stride(1)
        self._args.set(
            width=width, probs=probs, probs_row_stride=strides[0], probs_column_stride=strides[1]
        )
        if isinstance(keep, bool):
            self._args.set(keeps=None, keeps_all=keep)
        else:
            check_tensor("keep_merged", keep, (torch.bool,), (rows,), self._args.device)
            self._args.set(keeps=keep, keeps_stride=keep.stride(0))


def _bind_tree(kernel: Kernel, tree: DraftTree) -> None:
    kernel.args.set(
        tokens=tree.tokens,
        parents=tree.parents,
        probs=tree.probs,
        sizes=tree.sizes,
        width=tree.tokens.shape[1],
    )
