"""Launches csrc/drafting/commit.cu, which says what a commit leaves for the next to finish."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from draftgram.kernels.drafting.network import Network
from draftgram.kernels.drafting.remember import sharing_blocks
from draftgram.kernels.drafting.state import SPAN, DrafterState, check_rows, download, structs
from draftgram.kernels.runtime.args import CheckedIndices
from draftgram.kernels.runtime.device import is_capturing
from draftgram.kernels.runtime.layout import constants, enum_values, struct_dtype
from draftgram.kernels.runtime.module import load_kernel

_FILE = "drafting/commit.cu"
_KNOWN = constants(_FILE)
_BACKLOG = struct_dtype(_FILE, "Backlog")
_TOTALS = struct_dtype(_FILE, "Totals")
_SOURCES = [name.removeprefix("kFrom").lower() for name in enum_values(_FILE, "Origin")]


class Committer:
    """`log` has the fields of a `HistoryLog`."""

    def __init__(self, state: DrafterState, network: Network, log: dict[str, Any]) -> None:
        self._state, self._network = state, network
        self._device = device = state.device
        self._on_cuda = device.type == "cuda"
        self._max_requests = slots = state.sizes.max_requests
        self.latest = structs(SPAN, slots, device=device)
        """Where the last commit put each row's tokens."""
        self._totals = structs(_TOTALS, 1, device=device)
        self._buffers = buffers = {
            "backlogs": structs(_BACKLOG, 2, device=device),
            "pending": structs(SPAN, 2, slots, device=device),
            "carries": self.latest.new_zeros(2, slots, _KNOWN["kCarryWords"]),
            "latest": self.latest,
            "totals": self._totals,
            "finished": self.latest.new_zeros(1, dtype=torch.int64),
        }
        self.nbytes = sum(buffer.nbytes for buffer in buffers.values()) + network.nbytes
        fields = {
            **buffers,
            "state": state.fields,
            "training": state.training,
            "learner": network.learner_fields(),
            "log": log,
        }
        self._commit = load_kernel(_FILE, "commit", device, **fields)
        self._catch_up = load_kernel(_FILE, "commit", device, **fields)
        self._log = load_kernel(_FILE, "log_backlog", device, **fields)
        batch = self._commit.args.nested["batch"]
        self._batch = batch.raw
        self._slots, self._tokens, self._counts = (
            CheckedIndices(batch, name) for name in ("slots", "tokens", "counts")
        )
        self._other_blocks = _KNOWN["kTrainingSamples"] + 1 + 2 * sharing_blocks(device)
        self._can_defer = self._is_unlogged = self._is_captured = False

    def set_batch(
        self, slots: torch.Tensor, tokens: torch.Tensor | None, counts: torch.Tensor
    ) -> int:
        """Checks the input of the next `launch`, and returns its number of rows.

        Without `tokens`, they already stand in the contexts.
        """
        rows = self._slots.set(slots, None)[0]
        check_rows(rows, self._max_requests)
        self._counts.set(counts, rows)
        if tokens is None:
            self._tokens.clear()
            width = self._state.sizes.max_context
        else:
            width = self._tokens.set(tokens, rows, None)[1]
        self._batch.rows, self._batch.width = rows, width
        self._can_defer = tokens is None or width <= _KNOWN["kCarriedTokens"]
        return rows

    def launch(self, *, defer_learning: bool) -> None:
        """Appends the batch's tokens.

        With `defer_learning`, the next commit learns and remembers them beside its own work.
        Without it, a second launch does so at once. Two cases overrule it. A captured commit
        defers, since its replays are decoding steps. One whose `tokens` are too wide for the
        backlog never does.
        """
        rows = self._batch.rows
        if not rows:
            return
        capturing = self._on_cuda and is_capturing(self._device)
        defer = (defer_learning or capturing) and self._can_defer
        self._commit.args.raw.is_carried = defer
        self._commit.launch(rows + self._other_blocks)
        if not defer:
            self.catch_up()
        self._is_unlogged = defer
        self._is_captured |= capturing

    def catch_up(self) -> None:
        """Learns and remembers what the last commit left. Ranks must do this together."""
        self._catch_up.launch(self._other_blocks)

    def log_backlog(self) -> None:
        """Logs the last commit's tokens for a save, and changes no draft."""
        # A graph commits without our knowing.
        if self._is_unlogged or self._is_captured:
            self._log.launch(1)
            self._is_unlogged = False

    def backlog_entries(self, start: int) -> NDArray[np.int64]:
        """The entries that the last commit's tokens will make in the log, if they begin at `start`.

        For another thread, on a stream of its own. While a commit is under way, there are none.
        """
        buffers, nothing = self._buffers, np.zeros((0, 2), np.int64)
        finished = int(buffers["finished"])
        turn = 1 - (finished >> _KNOWN["kTickBits"]) % 2
        # The gradients before these fields are large.
        first_word = _BACKLOG.fields["log_start"][1] // 4  # type: ignore[index]
        words = np.empty(_BACKLOG.itemsize // 4, np.int32)
        words[first_word:] = buffers["backlogs"][turn, first_word:].cpu().numpy()
        backlog = words.view(_BACKLOG)[0]
        if backlog["log_start"] != start or not backlog["is_carried"]:
            return nothing
        rows = int(backlog["rows"])
        spans = download(buffers["pending"][turn, :rows], SPAN).copy()
        carries = buffers["carries"][turn, :rows].cpu().numpy().copy()
        if int(self._state.clock) != finished:
            return nothing
        counts = np.where(spans["salt"], spans["count"], 0)
        columns = np.arange(carries.shape[1]) - spans["begin"][:, None]
        tokens = carries[(columns >= 0) & (columns < counts[:, None])]
        serials, salts = (
            spans[name].astype(np.int64).repeat(counts) for name in ("serial", "salt")
        )
        return np.stack([serials << 32 | tokens, salts], axis=1)

    def forget(self) -> None:
        """Drops all that was learned about particular tokens, beside the history's own table."""
        self._state.recycled.zero_()
        self._network.forget_tokens()

    def outcomes(self) -> dict[str, dict[str, int]]:
        counts = download(self._totals, _TOTALS)[0]["outcomes"].tolist()
        return {
            source: {"offered": row[_KNOWN["kOffered"]], "accepted": row[_KNOWN["kAccepted"]]}
            for source, row in zip(_SOURCES, counts, strict=True)
        }

    def totals(self) -> dict[str, float]:
        totals = download(self._totals, _TOTALS)[0]
        return {
            "steps": int(totals["steps"]),
            "tokens": int(totals["tokens"]),
            "predicted_tokens": int(totals["expected"]) / _KNOWN["kForecastUnit"],
        }
