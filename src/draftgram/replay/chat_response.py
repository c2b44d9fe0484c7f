"""Works out what a model wrote after its prompt, from how its template writes a finished turn."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from draftgram.corpus.readers.fields import unpacked
from draftgram.corpus.readers.messages import Message, ToolCall
from draftgram.replay.dialect import (
    ASKED,
    CALL,
    OTHER,
    QUESTION,
    RESULT,
    SAID,
    TEXT_BESIDE_CALL,
    THOUGHT,
    Dialect,
    Entry,
)
from draftgram.replay.shared_prompts import shared_length

THINKING = {"enable_thinking": True, "thinking": True}
"""The options by which templates switch reasoning on."""
NO_REASONING = "the prompt opens reasoning, but the log holds none"
_USUAL_THOUGHT = "<think>\n", "\n</think>\n\n"
_INLINE_THOUGHT = re.compile(r"\s*(<think>)?(.*?)</think>(.*)", re.DOTALL)
# As keys, these stay last where a template sorts them.
_SEQUELS = "zzzprobe", "~~~probe"
_TEXT_MARK = re.compile(f"{SAID}|{THOUGHT}")


class ResponseWriter:
    """A response is rendered behind a short stand-in for its chat, which it cannot change."""

    def __init__(self, tokenizer: Any, dialect: Dialect) -> None:
        self._dialect = dialect
        source = str(tokenizer.chat_template)
        self._eos = tokenizer.eos_token or ""
        self._special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        used = [token for token in self._special if token in source or token == self._eos]
        tags = "|".join([*map(re.escape, sorted(used, key=len, reverse=True)), r"<[^<>\s]+>"])
        self._tag, self._piece = re.compile(tags), re.compile(rf"{tags}|\w+|.", re.DOTALL)
        asking = self._probe(add_generation_prompt=True)
        self.needs_switch_to_think = asking != self._probe(add_generation_prompt=True, **THINKING)
        self._trailer = self._find_trailer(asking)
        self._end_of_calls = self._find_end_of_calls()
        self._own_thought = self._find_thought()
        self._knows_thoughts = bool(self._own_thought) or "think>" in source
        answered = self._probe(Message("assistant", [SAID])).rpartition(SAID)[2]
        self._writes_end = bool(self._tag.search(answered.removesuffix(self._trailer)))
        self._ends = {kind: self._find_next_tag(kind) for kind in ("assistant", "call")}

    def write(
        self,
        message: Message,
        prompt: str,
        follows_result: bool,
        is_cut_off: bool,
        options: dict[str, Any],
        causes: set[str],
    ) -> str:
        """With its end token, unless it was cut off."""
        content, reasoning = message.content, message.reasoning
        # Some templates write only a chat's first calls in full.
        after = "tool" if follows_result and not message.calls else "user"
        context = self._dialect.chat_ending_in(after)
        inline = None if reasoning else _INLINE_THOUGHT.fullmatch(content)
        if inline and (self._opens_thought(prompt) or (inline[1] and self._knows_thoughts)):
            reasoning, content = inline[2], inline[3]
        elif not (reasoning or message.calls or "</think>" in content):
            # It may have ended within its reasoning, on a server that does not set that apart.
            is_open, thought = self._opens_thought(prompt), content.lstrip().removeprefix("<think>")
            if thought != content.lstrip() and self._knows_thoughts:
                return thought.removeprefix("\n" * prompt.endswith("\n")) if is_open else content
            if is_open and is_cut_off:
                return content
        # Marks stand in for the texts, which templates search for tags and cut up.
        marked = replace(message, parts=[_marked(content, SAID)])
        marked.reasoning = _marked(reasoning, THOUGHT)

        def turn(*calls: ToolCall) -> str:
            whole = replace(marked, calls=list(calls))
            text = self._marked_turn(context, whole, prompt, options, causes)
            if calls and self._end_of_calls:
                text = text.replace(self._end_of_calls, "") + self._end_of_calls
            return text.removesuffix(self._trailer)

        if is_cut_off and message.calls and isinstance(unpacked(message.calls[-1].arguments), str):
            *calls, last = message.calls
            text, other = (turn(*calls, self._dialect.continued(last, mark)) for mark in _SEQUELS)
            return _unmarked(text[: shared_length(text, other)], content, reasoning)
        text = turn(*message.calls)
        tags, marks = list(self._tag.finditer(text)), list(_TEXT_MARK.finditer(text))
        if is_cut_off and marks and not message.calls:
            text = text[: marks[-1].end()] + content[len(content.rstrip()) :]
        elif self._writes_end and tags:
            text = text[: tags[-1].start() if is_cut_off else tags[-1].end()]
        elif not is_cut_off:
            text += self._ends["call" if message.calls else "assistant"]
        return _unmarked(text, content, reasoning)

    def _marked_turn(
        self,
        context: list[Entry],
        message: Message,
        prompt: str,
        options: dict[str, Any],
        causes: set[str],
    ) -> str:
        asking = _turn(self._dialect.apply(context, add_generation_prompt=True, **options))

        def finished(message: Message) -> str:
            chat = context + self._dialect.answer(message, causes)
            return _turn(self._dialect.apply(chat, **options))

        whole, is_open = finished(message), self._opens_thought(prompt)
        has_thought = THOUGHT in message.reasoning
        opening, closing = self._own_thought or _USUAL_THOUGHT
        if (
            whole.startswith(asking)
            and (closing.strip() in whole or not is_open)
            and self._opens_thought(asking) == is_open
            and (THOUGHT in whole) == has_thought
        ):
            return self._with_content(whole[len(asking) :], message, causes)
        # The template drops the reasoning, or opens it otherwise in a prompt than in a turn.
        whole = finished(replace(message, reasoning="")) if has_thought else whole
        text = whole[self._shared(asking, whole) :]
        before, tag, after = text.partition(closing.strip())
        if tag and before.strip() in ("", opening.strip()):
            text = after.lstrip()
            closing = tag + after.removesuffix(text)
        text = self._with_content(text, message, causes)
        if has_thought and not self._knows_thoughts:
            causes.add("the chat template has no form for reasoning")
        if is_open and not has_thought:
            causes.add(NO_REASONING)
        if has_thought or is_open:
            return opening * (not is_open) + THOUGHT * has_thought + closing + text
        return text

    def _with_content(self, text: str, message: Message, causes: set[str]) -> str:
        if SAID in text or SAID not in message.content:
            return text
        causes.add(TEXT_BESIDE_CALL)
        return f"{SAID}\n{text}"

    def _opens_thought(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((self._own_thought or _USUAL_THOUGHT)[0].strip())

    def _shared(self, a: str, b: str) -> int:
        """Like `shared_length`, but never ends within a tag or a word."""
        pieces = self._piece.findall(a)
        return sum(map(len, pieces[: shared_length(pieces, self._piece.findall(b))]))

    def _probe(self, *answers: Message, **options: Any) -> str:
        chat = [entry for answer in answers for entry in self._dialect.answer(answer, set())]
        return _turn(self._dialect.probe([QUESTION, *chat], **options))

    def _find_trailer(self, asking: str) -> str:
        """What the template puts after any chat: a document's end, or a prompt for more."""
        asked = self._probe()
        if asked == asking:
            return asked[tag.end() :] if (tag := self._tag.search(asked)) else ""
        return asked[self._shared(asked, self._probe(Message("assistant", [SAID]))) :]

    def _find_end_of_calls(self) -> str:
        """What closes a list of calls, if the template forgets that after a single one."""
        one, two = (
            self._probe(Message("assistant", calls=[CALL] * count)).rpartition(OTHER)[2]
            for count in (1, 2)
        )
        return two[len(one) :] if one and two.startswith(one) else ""

    def _find_thought(self) -> tuple[str, str] | None:
        """The text around reasoning. Some templates show it only beside a call."""
        for bare in (Message("assistant", calls=[CALL]), Message("assistant", [SAID])):
            without = self._probe(bare, **THINKING)
            whole = self._probe(replace(bare, reasoning=THOUGHT), **THINKING)
            start = self._shared(without, whole)
            opening, _, closing = whole[start:].removesuffix(without[start:]).partition(THOUGHT)
            if opening.strip() and closing.strip() and whole.endswith(without[start:]):
                return opening, closing
        return None

    def _find_next_tag(self, kind: str) -> str:
        """A model whose turns have no end token stops with the token that opens the next one."""
        chat = self._dialect.chat_ending_in(kind)
        longer = self._dialect.chat_ending_in("tool") if kind == "call" else [*chat, QUESTION]
        ended, continued = (self._dialect.probe(c).rpartition(OTHER)[2] for c in (chat, longer))
        tag = self._tag.match(continued.removeprefix(ended))
        return tag[0] if tag and tag[0] in self._special else self._eos


def _turn(rendered: str) -> str:
    """What follows the stand-in's last text."""
    return rendered.rpartition(ASKED)[2].rpartition(RESULT)[2]


def _marked(text: str, mark: str) -> str:
    """The white space around it stays, for the template to keep or to trim."""
    return text.replace(text.strip(), mark, 1) if text.strip() else text


def _unmarked(text: str, content: str, reasoning: str) -> str:
    texts = {SAID: content.strip(), THOUGHT: reasoning.strip()}
    return _TEXT_MARK.sub(lambda mark: texts[mark[0]], text)
