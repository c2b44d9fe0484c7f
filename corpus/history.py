"""What other requests have generated, live or finished, in a fixed number of bytes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from draftgram.corpus.names import name_hash
from draftgram.corpus.paths import PathLike
from draftgram.corpus.side_stream import beside_decoding
from draftgram.corpus.tensor_file import read_tensors, write_tensors
from draftgram.kernels.drafting.remember import log_fields, remember
from draftgram.kernels.drafting.state import SET_WORDS, SPAN
from draftgram.kernels.errors import CorpusError, InputError
from draftgram.kernels.runtime.device import is_capturing

MIN_HISTORY_BYTES = 1 << 15
MAX_HISTORY_BYTES = 1 << 36
# A new token takes eight table entries of 8 bytes, and 16 bytes of the log.
_BYTES_PER_TOKEN = 80
_FILE_VERSION = 1
# One MiB, so that a step's own copies never wait long for the GPU's copy engine.
_COPIED_AT_ONCE = 1 << 16


def namespace_salt(namespace: str) -> int:
    """The non-zero int64 that keeps a namespace's contexts apart from all others."""
    if not isinstance(namespace, str):
        raise InputError(f"namespace must be a string, not {namespace!r}")
    return name_hash(namespace)


class Writer(Protocol):
    """The drafter's commits, which reach the history one launch late."""

    def log_backlog(self) -> None: ...

    def catch_up(self) -> None: ...

    def forget(self) -> None: ...

    def backlog_entries(self, start: int) -> NDArray[np.int64]: ...


class Sharing(Protocol):
    """The exchange with a history store."""

    nbytes: int

    def synchronize(self, timeout: float | None) -> None: ...

    def stats(self) -> dict[str, float]: ...


class Responses(NamedTuple):
    """Response `i` is `tokens[offsets[i]:offsets[i + 1]]`."""

    tokens: NDArray[np.int32]
    offsets: NDArray[np.int64]
    salts: NDArray[np.int64]
    serials: NDArray[np.int64]


class History:
    """`save` and `store_stats` are safe from any thread. The rest belongs to the one that decodes.

    Attributes:
        sets: The hash table that the kernels read and update.
        log: The latest tokens, in a ring: `serial << 32 | token`, and the namespace's salt.
        logged: `[1]`: the tokens ever logged. Kernels advance it after writing the entries.
        writer: What holds updates back, if anything does.
        sharing: What connects it to a store, if it has one.
    """

    def __init__(self, nbytes: int, vocab_size: int, tokenizer: Any, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._tokenizer = tokenizer
        self._device = device
        tokens = nbytes // _BYTES_PER_TOKEN
        self.sets = _aligned_zeros(tokens // 2, SET_WORDS, device)
        self.log = _aligned_zeros(tokens, 4, device).view(torch.int64)
        self.logged = torch.zeros(1, dtype=torch.int64, device=device)
        self.writer: Writer | None = None
        self.sharing: Sharing | None = None
        # Stretches of the log that came from files, and that a store's thread has yet to pass.
        self._loaded: deque[range] = deque()
        # The log before this position holds text that was erased from the store.
        self._retired = 0
        self._serials = 0
        self._decode_thread = threading.current_thread()
        self._rewrite_lock = threading.Lock()
        self._rewrites = 0
        self._rewritten: torch.cuda.Event | None = None

    @property
    def nbytes(self) -> int:
        inbox = self.sharing.nbytes if self.sharing else 0
        return self.sets.nbytes + self.log.nbytes + self.logged.nbytes + inbox

    def clear(self) -> None:
        """Forgets every namespace. Corpora and the live requests' own contexts stay.

        With a store, the responses stay too, since they would only come back from it.
        Other threads call `drafter.corpora.clear_history()` instead.
        """
        with self._rewriting():
            for tensor in () if self.sharing else (self.sets, self.log, self.logged):
                tensor.zero_()
            if self.writer:
                self.writer.forget()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits until this drafter's tokens are in its store, and all that is stored is taken in.

        After `timeout` seconds it raises TimeoutError, and the exchange goes on in the background.
        All ranks call it between the same two steps. Without a store it does nothing.
        """
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InputError(f"timeout must be None or a number of seconds, not {timeout!r}")
        if self.sharing:
            if is_capturing(self._device):
                raise InputError("synchronize cannot be captured: call it between replays")
            self._flush_and_wait()
            self.sharing.synchronize(timeout)

    def store_stats(self) -> dict[str, float]:
        """Tokens sent, taken and dropped, the lag, and faults. Empty without a store."""
        return self.sharing.stats() if self.sharing else {}

    def flush(self) -> None:
        """Logs the latest commit's tokens, so that a save has them. No draft changes."""
        if self.writer:
            self.writer.log_backlog()

    def save(self, path: PathLike) -> int:
        """Writes the latest responses, atomically, and returns their number of tokens.

        A server calls it from a thread other than the one that decodes. Decoding then goes on
        meanwhile, and the file may lack the latest steps. A new file is private to its owner.
        """
        if threading.current_thread() is self._decode_thread:
            self._flush_and_wait()
        try:
            tokens, offsets, salts, _ = responses_of(self._copy_log(self._retired)[1])
        except MemoryError:
            raise CorpusError(f"cannot write {path}: out of memory") from None
        # It holds tokens, not the table, so it loads into any size.
        arrays = {"tokens": tokens, "offsets": offsets, "namespaces": salts}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        write_tensors(
            *(path, "history", _FILE_VERSION, tensors, self._vocab_size, self._tokenizer),
            private=True,
        )
        return len(tensors["tokens"])

    def load(self, path: PathLike) -> int:
        """Adds the responses of a saved history, each to its namespace. Returns their tokens.

        They are not sent to a store.
        """
        saved = read_tensors(path, "history", _FILE_VERSION, self._vocab_size, self._tokenizer)
        if fault := _file_fault(saved.tensors, self._vocab_size):
            raise CorpusError(f"{path} is damaged: {fault}")
        tokens = saved.tensors["tokens"]
        self.remember(tokens, saved.tensors["offsets"].numpy(), saved.tensors["namespaces"].numpy())
        return len(tokens)

    def remember(self, tokens: torch.Tensor, offsets: NDArray[np.int64], salts: ArrayLike) -> None:
        """For `load` and replays: adds whole responses, laid out as in `Responses`, unchecked."""
        spans = np.zeros(len(offsets) - 1, SPAN)
        spans["text"], spans["count"] = offsets[:-1], np.diff(offsets)
        spans["salt"] = np.asarray(salts, np.int64)
        spans["serial"] = self.take_serials(len(spans))
        words = torch.from_numpy(spans.view(np.int32).reshape(len(spans), SPAN.itemsize // 4))
        with self._rewriting():
            if self.sharing:
                start, count = int(self.logged), int(spans["count"][spans["salt"] != 0].sum())
                self._loaded += [range(start, start + count)] if count else []
            remember(self.sets, self.log_fields(), tokens.to(self._device), words.to(self._device))

    def generated(self, start: int, limit: int) -> tuple[NDArray[np.int64], int, int]:
        """For a store's thread: up to `limit` of the log's entries from `start` on, without files'.

        Also returns where to go on, and how many were overwritten before they could be read.
        """
        first, entries = self._copy_log(start, limit)
        if self._loaded and (loaded := self._loaded[0]).start <= first + len(entries):
            self._loaded.popleft()
            lost = max(min(first, loaded.start) - start, 0)
            return entries[: max(loaded.start - first, 0)], max(loaded.stop, start), lost
        if not len(entries) and self.writer:
            with beside_decoding(self._device):
                entries = self.writer.backlog_entries(first)
        return entries, first + len(entries), first - start

    def retire_log(self) -> int:
        """For a store's thread: keeps all tokens so far out of saves. Returns where they end."""
        with beside_decoding(self._device):
            end = int(self.logged)
            self._retired = end + (len(self.writer.backlog_entries(end)) if self.writer else 0)
        return self._retired

    def erase(self) -> None:
        """Empties the table after an erasure in the store. Newer tokens in the log stay there."""
        if self.writer:
            self.writer.catch_up()
            self.writer.forget()
        self.sets.zero_()

    def note_decode_thread(self) -> None:
        """Records that the caller is the thread that decodes: only that one may `flush`."""
        self._decode_thread = threading.current_thread()

    def take_serials(self, count: int) -> NDArray[np.int64]:
        """Numbers that tell responses apart in the log."""
        self.note_decode_thread()
        self._serials += count
        return np.arange(self._serials - count, self._serials) % 2**31

    def log_fields(self) -> dict[str, Any]:
        """The log as the kernels take it."""
        return log_fields(self.log, self.logged)

    def _flush_and_wait(self) -> None:
        self.flush()
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    @contextmanager
    def _rewriting(self) -> Iterator[None]:
        """Marks a clear or a load, which makes a save that is under way copy the log again."""
        if self.writer:
            self.writer.catch_up()
        with self._rewrite_lock:
            self._rewrites += 1
            yield
            if self._device.type == "cuda" and not is_capturing(self._device):
                self._rewritten = torch.cuda.current_stream(self._device).record_event()

    def _copy_log(self, after: int, limit: int | None = None) -> tuple[int, NDArray[np.int64]]:
        """The oldest entries that are left from position `after` on, and where they start.

        Steps may append meanwhile, and never wait for it.
        """
        capacity = len(self.log)
        while True:
            with self._rewrite_lock:
                rewrites, rewritten = self._rewrites, self._rewritten
            with beside_decoding(self._device):
                if rewritten is not None:
                    rewritten.synchronize()
                end = int(self.logged)
                start = max(end - capacity, after)
                entries = np.empty((min(max(end - start, 0), limit or capacity), 2), np.int64)
                # The oldest go first, because they are the next to be overwritten.
                done = 0
                while done < len(entries):
                    place = (start + done) % capacity
                    piece = self.log[place : place + min(_COPIED_AT_ONCE, len(entries) - done)]
                    entries[done : done + len(piece)] = piece.cpu().numpy()
                    done += len(piece)
                overwritten = max(int(self.logged) - capacity - start, 0) if done else 0
            with self._rewrite_lock:
                if rewrites == self._rewrites:
                    return start + overwritten, entries[overwritten:]


def responses_of(log: NDArray[np.int64]) -> Responses:
    """Requests' tokens are interleaved in the log. Serial numbers put them together again."""
    log = log.take(np.argsort(log[:, 0] >> 32, kind="stable"), axis=0)
    serials, salts = log[:, 0] >> 32, log[:, 1]
    # Salts are compared too, so that a half-written entry cannot move text to another namespace.
    first = np.ones(len(log), bool)
    first[1:] = (serials[1:] != serials[:-1]) | (salts[1:] != salts[:-1])
    starts = np.flatnonzero(first)
    offsets = np.append(starts, len(log))
    return Responses(log[:, 0].astype(np.int32), offsets, salts[starts], serials[starts])


def _file_fault(tensors: dict[str, torch.Tensor], vocab_size: int) -> str | None:
    wanted = {
        "tokens": (torch.int32, 1),
        "offsets": (torch.int64, 1),
        "namespaces": (torch.int64, 1),
    }
    if {name: (tensor.dtype, tensor.ndim) for name, tensor in tensors.items()} != wanted:
        return "it lacks the arrays of a history"
    tokens, offsets, namespaces = (tensors[name].numpy() for name in wanted)
    if len(offsets) != len(namespaces) + 1 or offsets[0] != 0 or offsets[-1] != len(tokens):
        return "its offsets do not cover its tokens"
    if np.any(offsets[1:] < offsets[:-1]) or np.any(np.diff(offsets) >= 2**31):
        return "its offsets are out of order"
    if np.any((tokens < 0) | (tokens >= vocab_size)):
        return "it holds ids outside the vocabulary"
    return None


def _aligned_zeros(rows: int, words: int, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        return torch.zeros(rows, words, dtype=torch.int32, device=device)
    # NumPy asks for huge pages. Writing them now keeps their faults out of the first steps.
    memory = np.full(rows * words + SET_WORDS, 0, dtype=np.int32)
    start = -memory.ctypes.data // 4 % SET_WORDS
    return torch.from_numpy(memory[start : start + rows * words].reshape(rows, words))
