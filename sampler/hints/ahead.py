"""Hints for the next draft, worked out while the present one is still being verified.

The next draft starts after a part of the present one and one more token, which nobody knows yet.
That token is mostly part of a value, and there are too many of those to ask about. So these hints
are a graph: a jump stands for a whole kind of tokens, and may lead back to its own node.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from draftgram.kernels.hints import JUMP
from draftgram.sampler.hints.forced import Lookahead, first_forced_token, forced_text
from draftgram.sampler.hints.kinds import (
    DIGITS,
    PROSE,
    SPACE,
    SPACED_WORD,
    START,
    WORD,
    Followers,
    Symbol,
    TokenKinds,
    count_pairs,
)
from draftgram.sampler.hints.spelling import FORCED_CHARACTERS, Spelling
from draftgram.sampler.hints.tree import FORCED, MASK_ROW, NODE_WORDS, TOKEN
from draftgram.sampler.masks.matcher import Path, Scratch, allows
from draftgram.sampler.masks.table import MaskTable

STEP_QUESTIONS = 128
_REQUEST_QUESTIONS = 32
_FADE = 0.95
"""Each further token is that much less likely to lie within the next draft."""
_LEAST_CHANCE = 0.02
_DRAFT_WEIGHT = 4.0
"""A pair of symbols in the request's draft counts as that many in our sample of JSON."""
_ANY_WORD_WEIGHT = 0.3
_NODES_A_QUESTION = 3
"""At most: its own node, the jump to it and a jump from it. Forced text takes what is left."""


@dataclass(slots=True)
class HintGraph:
    """Plain values, so that one process can find the hints and another use them."""

    length: int
    nodes: list[int] = field(default_factory=list)
    """As in `GrammarHints.nodes`, without the masks' rows."""
    masks: dict[int, bytes] = field(default_factory=dict)

    def spell_out(self, spelling: Spelling) -> HintGraph:
        """Adds the masks inside forced text. They follow from its spelling, so need not travel."""
        tokens, forced = self.nodes[TOKEN::NODE_WORDS], self.nodes[FORCED::NODE_WORDS]
        for node, (token, after) in enumerate(zip(tokens, forced, strict=True)):
            if token != JUMP and after >= 0 and node not in self.masks:
                self.masks[node] = spelling.rivals(after)
        return self

    def pin(self, table: MaskTable) -> list[int]:
        rows = table.pin(self.masks.values())
        for node, row in zip(self.masks, rows, strict=True):
            self.nodes[NODE_WORDS * node + MASK_ROW] = row
        return rows


class Scout:
    """What all searches share. `capacity` bounds a graph's nodes."""

    def __init__(
        self, spelling: Spelling, scratch: Scratch, vocab_size: int, capacity: int
    ) -> None:
        self.spelling, self.scratch, self.capacity = spelling, scratch, capacity
        self.kinds = TokenKinds(spelling, vocab_size)

    def search(
        self,
        grammar: Lookahead,
        tokens: Sequence[int],
        parents: Sequence[int],
        questions: int,
        is_late: Callable[[], bool],
    ) -> HintGraph:
        """Asks along a draft tree, and then about the likeliest ways off it.

        The root takes a question in any case. No more follow once `is_late` says so.
        """
        search = _Search(self, grammar, min(questions, _REQUEST_QUESTIONS), is_late)
        search.follow(tokens, parents)
        search.branch_out()
        return search.graph


class _State(NamedTuple):
    """A node that is no jump."""

    path: Path
    """One way to get there, with an example in the place of each kind."""
    chance: float


class _Search:
    def __init__(
        self, scout: Scout, grammar: Lookahead, questions: int, is_late: Callable[[], bool]
    ) -> None:
        self.graph = HintGraph(grammar.length)
        self._scout, self._kinds, self._grammar = scout, scout.kinds, grammar
        self._questions, self._is_late = questions, is_late
        self._states: dict[int, _State] = {}
        self._edges: dict[tuple[int, Symbol], int] = {}
        self._drafted: Followers = {}
        self._waiting: list[tuple[float, int, Symbol]] = []
        """A heap of the edges yet to be asked about: minus their chance, node and symbol."""

    def follow(self, tokens: Sequence[int], parents: Sequence[int]) -> None:
        symbols = self._kinds.symbols
        # A prompt may end in a media placeholder, and engines pad drafts with -1.
        tokens = [token if 0 <= token < len(symbols) else 0 for token in tokens]
        links = list(zip(tokens, parents, strict=True))[1:]
        pairs = [
            (symbols[tokens[parent]], symbols[token]) for token, parent in links if parent >= 0
        ]
        count_pairs(self._drafted, dict.fromkeys(pairs), _DRAFT_WEIGHT)
        self._ask(self._add(0, -1), _State((), 1.0), symbols[tokens[0]])
        places = [0]
        for token, parent in links:
            above = places[parent] if parent >= 0 else -1
            places.append(self._step(above, token) if above >= 0 else -1)

    def branch_out(self) -> None:
        while self._waiting and self._may_ask():
            minus_chance, node, symbol = heapq.heappop(self._waiting)
            if (node, symbol) not in self._edges:
                self._extend(node, symbol, self._kinds.examples.get(symbol, symbol), -minus_chance)

    def _step(self, node: int, token: int) -> int:
        """The node after a drafted token, or -1 if that is forbidden or cannot be asked about."""
        edges, symbol, mask = self._edges, self._kinds.symbols[token], self.graph.masks.get(node)
        if (node, token) in edges:
            return edges[node, token]
        is_forced = self.graph.nodes[NODE_WORDS * node + FORCED] >= 0
        if (mask and not allows(mask, token)) or (not mask and is_forced):
            return -1
        if (node, PROSE) in edges:
            if allows(self._kinds.masks[PROSE], token):
                return node
            symbol = token
        elif symbol not in (DIGITS, SPACE) or not mask:
            symbol = token
        if (node, symbol) not in edges and self._may_ask():
            self._extend(node, symbol, token, self._states[node].chance * _FADE)
        return edges.get((node, symbol), -1)

    def _may_ask(self) -> bool:
        return self._questions > 0 and self._room() >= _NODES_A_QUESTION and not self._is_late()

    def _room(self) -> int:
        return self._scout.capacity - len(self.graph.nodes) // NODE_WORDS

    def _extend(self, parent: int, symbol: Symbol, token: int, chance: float) -> None:
        node = self._edges[parent, symbol] = self._add(token, parent)
        if symbol < 0:
            self._jump(parent, symbol, node)
        state = _State((*self._states[parent].path, token), chance)
        self._ask(node, state, self._kinds.symbols[token], by_jump=symbol < 0)

    def _ask(self, node: int, state: _State, last: Symbol, *, by_jump: bool = False) -> None:
        """Adds the text that is forced after a node, and then looks at the choice that follows."""
        self._questions -= 1
        self._states[node] = state
        spelling, grammar = self._scout.spelling, self._grammar
        text = forced_text(grammar, state.path, spelling, self._scout.scratch)
        run = spelling.run(text[:FORCED_CHARACTERS]).tokens if text else ()
        is_text = spelling.control_tokens.isdisjoint(run) and grammar.stop_ids.isdisjoint(run)
        # Punctuation at the end of forced text may fuse with what comes next, as in `":`.
        settled = run[:-1] if run and self._kinds.symbols[run[-1]] >= 0 else run
        if settled := settled[: self._room() - 1] if is_text else ():
            for token in settled:
                self.graph.nodes[NODE_WORDS * node + FORCED] = token
                parent, node = node, self._add(token, node)
                self._edges[parent, token] = node
                state = self._states[node] = _State((*state.path, token), state.chance * _FADE)
            self._ask(node, state, self._kinds.symbols[settled[-1]])
        elif mask := grammar.mask(state.path, self._scout.scratch):
            self.graph.masks[node] = mask
            ways = self._ways_on(node, mask, last, by_jump)
            if text:
                self._force_one(node, mask, ways, run)
            total = sum(ways.values())
            for symbol, weight in ways.items():
                if (chance := state.chance * _FADE * weight / total) > _LEAST_CHANCE:
                    heapq.heappush(self._waiting, (-chance, node, symbol))

    def _ways_on(self, node: int, mask: bytes, last: Symbol, by_jump: bool) -> dict[Symbol, float]:
        """Weighs the symbols that may leave a node. A kind that would stay there gets its loop."""
        kinds = self._kinds
        is_free = self._scout.spelling.is_free_text(mask)
        before = WORD if is_free else last
        ways = dict(kinds.usual_after(before, mask))
        if node == 0 and not is_free:  # The grammar may begin here, after any token.
            ways = dict(kinds.usual_after(START, mask)) | ways
        if before in self._drafted:
            for symbol, weight in kinds.allowed(self._drafted[before], mask).items():
                ways[symbol] = ways.get(symbol, 0) + weight
        by_kind = {kind: ways.pop(kind, 0) + _ANY_WORD_WEIGHT for kind in (WORD, SPACED_WORD)}
        if is_free:
            self._jump(node, PROSE, node)
            return {s: w for s, w in ways.items() if s >= 0 and not allows(kinds.masks[PROSE], s)}
        # Where only digits may follow, as in a date, each one moves the grammar on.
        if by_jump and ways.keys() - {last} and allows(mask, self._states[node].path[-1]):
            self._jump(node, last, node)
            ways.pop(last, None)
        words = kinds.few_words(mask)
        for word in words:
            ways[word] = by_kind[kinds.symbols[word]] / len(words)
        return ways

    def _force_one(self, node: int, mask: bytes, ways: dict[Symbol, float], run: Path) -> None:
        """Forced text begins here, but its first token is in doubt. The mask must vouch for it."""
        texts, path = self._kinds.texts, self._states[node].path
        fused = [s for s in ways if run and s >= 0 and texts[s].startswith(texts[run[0]] or "\0")]
        fused.sort(key=ways.__getitem__, reverse=True)
        asked = self._grammar, path, self._scout.spelling, self._scout.scratch
        for token in (*fused[:1], *run[:1]) or first_forced_token(*asked):
            if allows(mask, token):
                self.graph.nodes[NODE_WORDS * node + FORCED] = token
                ways.setdefault(token, sum(ways.values()) or 1.0)
                return

    def _jump(self, parent: int, kind: Symbol, target: int) -> None:
        self._edges[parent, kind] = target
        self.graph.masks[self._add(JUMP, parent, target)] = self._kinds.masks[kind]

    def _add(self, token: int, parent: int, forced: int = -1) -> int:
        self.graph.nodes += token, parent, forced, -1
        return len(self.graph.nodes) // NODE_WORDS - 1
