"""Asks a request's grammar about the continuations that the drafter may want."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from draftgram.sampler.hints.forced import Lookahead, first_forced_token, forced_text
from draftgram.sampler.hints.spelling import FORCED_CHARACTERS, Run, Spelling
from draftgram.sampler.masks.matcher import Path, Scratch, allows
from draftgram.sampler.masks.table import MaskTable

NODE_WORDS = 4
TOKEN, PARENT, FORCED, MASK_ROW = range(NODE_WORDS)
_SMALL_BATCH = 16
_BARE_ROOT = (0, -1, -1, -1)
_CACHED_CHAINS = 4096


@dataclass(frozen=True, slots=True)
class HintShape:
    """What the trees of one batch share."""

    spelling: Spelling
    scratch: Scratch
    capacity: int
    """The most nodes."""
    depth: int
    """The most forced tokens after any node."""
    asks_after_runs: bool
    """The mask after forced text gains under 1% more tokens, so only a small batch affords it."""

    @staticmethod
    def for_batch(
        spelling: Spelling, scratch: Scratch, capacity: int, depth: int, requests: int
    ) -> HintShape:
        return HintShape(spelling, scratch, capacity, depth, requests <= _SMALL_BATCH)


class Stem:
    """Hints that took a single question: the root and its forced text, or the root and its mask.

    They are what a `HintTree` would begin with, at a fraction of its cost. They cannot grow.
    """

    __slots__ = ("_masks", "length", "nodes")

    def __init__(self, length: int, masks: Sequence[bytes], nodes: Path = _BARE_ROOT) -> None:
        """`masks` belong to the first nodes."""
        self.length, self._masks, self.nodes = length, masks, list(nodes)

    @staticmethod
    def of(grammar: Lookahead, shape: HintShape) -> Stem | None:
        """None where it takes more than one question."""
        text = forced_text(grammar, (), shape.spelling, shape.scratch)
        if not text:
            mask = grammar.mask((), shape.scratch)
            return Stem(grammar.length, (mask,) if mask else ())
        run, goes_on = shape.spelling.run(text[:FORCED_CHARACTERS])
        if goes_on or shape.asks_after_runs or not grammar.stop_ids.isdisjoint(run):
            return None
        run = run[: shape.depth]
        return Stem(grammar.length, [*map(shape.spelling.rivals, run)], _chain(run))

    def pin(self, table: MaskTable) -> list[int]:
        """Gives the masks rows, writes those into the nodes, and returns them."""
        rows = table.pin(self._masks)
        self.nodes[MASK_ROW : NODE_WORDS * len(rows) : NODE_WORDS] = rows
        return rows


@lru_cache(_CACHED_CHAINS)
def _chain(run: Path) -> Path:
    """The nodes of a root that forces these tokens."""
    nodes = zip((0, *run), range(-1, len(run)), (*run, -1), strict=True)
    return tuple(word for node in nodes for word in (*node, -1))


class HintTree:
    """One request's hints, rooted at its accepted tokens.

    Questions to the grammar are what hints cost, so two kinds of node go without them until a draft
    needs more. In forced text, a node's mask follows from the spelling of its forced token. After
    prose in free text, a node has no mask.
    """

    __slots__ = (
        *("_children", "_exact", "_free", "_runs", "_shape"),
        *("grammar", "length", "new_masks", "nodes", "questions"),
    )

    def __init__(self, grammar: Lookahead, shape: HintShape) -> None:
        self.grammar = grammar
        self.length = self.questions = 0
        self.nodes = list(_BARE_ROOT)
        """As in `GrammarHints.nodes`. The table fills in the masks' rows."""
        self.new_masks: dict[int, bytes] = {}
        """Nodes and their masks, until the table has taken them."""
        self._exact: dict[int, bytes] = {}
        self._children: dict[tuple[int, int], int] = {}
        self._runs: dict[int, Run] = {}
        """The forced tokens after a node, until they have been added."""
        self._free: dict[int, bytes] = {}
        """Nodes in free text, with the mask that was last seen there."""
        self._shape = shape

    def grow(
        self, tokens: Sequence[int], parents: Sequence[int], spent: Callable[[], bool]
    ) -> bool:
        """Adds a draft tree's nodes, then the text forced after each. Says if there is news.

        It stops asking once `spent` says so.
        """
        if not self.questions:
            self.length = self.grammar.length
            self._ask(0, ())
        places = [0]
        for token, parent in zip(tokens[1:], parents[1:], strict=True):
            above = places[parent] if parent >= 0 else -1
            places.append(self._child(above, token, spent) if above >= 0 else -1)
        if self._runs:
            self._follow_runs(spent)
        return bool(self.new_masks)

    def pin(self, table: MaskTable) -> list[int]:
        """As `Stem.pin`, for the masks that are new."""
        nodes, rows = self.nodes, table.pin(self.new_masks.values())
        for node, row in zip(self.new_masks, rows, strict=True):
            nodes[NODE_WORDS * node + MASK_ROW] = row
        self.new_masks.clear()
        return rows

    def _follow_runs(self, spent: Callable[[], bool]) -> None:
        runs, nodes, children, shape = self._runs, self.nodes, self._children, self._shape
        for node in list(runs):
            room = shape.depth
            while node in runs:
                whole, goes_on = runs.pop(node)
                size = len(nodes) // NODE_WORDS
                run = whole[: min(room, shape.capacity - size)]
                if not run or (node, run[0]) in children:  # Such a child has a run of its own.
                    break
                for child, token in enumerate(run, size):
                    if nodes[NODE_WORDS * node + FORCED] < 0:
                        nodes[NODE_WORDS * node + FORCED] = token
                        self.new_masks[node] = shape.spelling.rivals(token)
                    nodes += token, node, -1, -1
                    children[node, token], node = child, child
                room -= len(run)
                if len(run) < len(whole):
                    self._force(node, Run(whole[len(run) :], goes_on))
                elif (goes_on or shape.asks_after_runs) and not spent():
                    self._ask(node, self._path(node))

    def _child(self, parent: int, token: int, spent: Callable[[], bool]) -> int:
        """Finds or adds a node. Returns -1 if the token is forbidden, or room or time is out."""
        if (node := self._children.get((parent, token))) is not None:
            return node
        nodes, shape, mask = self.nodes, self._shape, self._exact.get(parent)
        spelling, forced = shape.spelling, nodes[NODE_WORDS * parent + FORCED]
        if token != forced:
            if mask is None and forced >= 0:
                mask = spelling.rivals(forced)
            if mask and not allows(mask, token):
                return -1
        if (node := len(nodes) // NODE_WORDS) == shape.capacity:
            return -1
        run, free = self._runs.get(parent) if token == forced else None, self._free.get(parent)
        is_known = len(run.tokens) > 1 if run else free is not None and spelling.is_prose(token)
        if not is_known:
            if spent():
                return -1
            path = self._path(parent)
            seems_allowed = token == forced or (free is not None and allows(free, token))
            if not seems_allowed and not allows(self._mask(parent, path), token):
                return -1
        self._children[parent, token] = node
        nodes += token, parent, -1, -1
        if not is_known:
            self._ask(node, (*path, token))
        elif run:
            self._force(node, Run(run.tokens[1:], run.goes_on))
        elif free:
            self._free[node] = free
        return node

    def _ask(self, node: int, path: Path) -> None:
        grammar, spelling, scratch = self.grammar, self._shape.spelling, self._shape.scratch
        self.questions += 1
        if text := forced_text(grammar, path, spelling, scratch):
            run = spelling.run(text[:FORCED_CHARACTERS])
            tokens = run.tokens
            is_text = tokens and tokens[0] not in spelling.control_tokens
            if is_text and grammar.stop_ids.isdisjoint(tokens):
                return self._force(node, run)
            # The mask must vouch for this token. xgrammar's own split of the text may do instead.
            mask = self._mask(node, path)
            for token in (*tokens[:1], *first_forced_token(grammar, path, spelling, scratch)):
                if allows(mask, token):
                    return self._force(node, Run((token,), True))
        self._mask(node, path)
        return None

    def _force(self, node: int, run: Run) -> None:
        token = self.nodes[NODE_WORDS * node + FORCED] = run.tokens[0]
        self._runs[node] = run
        if node not in self._exact:
            self.new_masks[node] = self._shape.spelling.rivals(token)

    def _mask(self, node: int, path: Path) -> bytes:
        """The grammar's own mask, which replaces any other."""
        mask = self._exact.get(node)
        if mask is None:
            mask = self._exact[node] = self.grammar.mask(path, self._shape.scratch)
            if mask:
                self.new_masks[node] = mask
                if self._shape.spelling.is_free_text(mask):
                    self._free[node] = mask
        return mask

    def _path(self, node: int) -> Path:
        path: Path = ()
        while node:
            path = (self.nodes[NODE_WORDS * node + TOKEN], *path)
            node = self.nodes[NODE_WORDS * node + PARENT]
        return path
