"""A schema's objects as a tool's arguments in XML-like markup."""

from __future__ import annotations

from xml.sax.saxutils import escape

from draftgram.sampler.grammar.formats import JsonStyle
from draftgram.sampler.grammar.regular.automaton import Dfa
from draftgram.sampler.grammar.regular.ebnf import Symbol, literal
from draftgram.sampler.grammar.schema.entry_rules import EntryRules
from draftgram.sampler.grammar.schema.facts import NUMBERS, Kind, Node, Scalar
from draftgram.sampler.grammar.schema.json_rules import TOKEN_STARTS, JsonRules, whitespace
from draftgram.sampler.grammar.schema.markups import Markup
from draftgram.sampler.grammar.schema.raw_strings import RawScalars
from draftgram.sampler.grammar.schema.scalar_rules import spellings
from draftgram.sampler.grammar.schema.shapes import Shape
from draftgram.sampler.grammar.schema.value_rules import ValueRules, Workspace

_PYTHON_WORDS = ('"True"', '"False"', '"None"')


class MarkupRules(ValueRules):
    """A value's rule runs from its label to its end."""

    _scalars: RawScalars

    def __init__(self, workspace: Workspace, style: JsonStyle, markup: Markup) -> None:
        super().__init__(workspace, style.extra_keys)
        self._markup = markup
        self._scalars = RawScalars(workspace, markup.quoting)
        self._json = JsonRules(workspace, style, avoided=markup.quoting.end)
        # Templates put line breaks between the tags, whatever the layout of JSON.
        starts = ('"<"', *TOKEN_STARTS, *_PYTHON_WORDS)
        self._space = whitespace(self._rules, style.max_whitespace, *starts)
        self._objects = self._arrays = EntryRules(self._rules, ("", ""), self._space, [self._space])
        self._pointer = ""

    def arguments(self, root: Node, pointer: str) -> int:
        """The rule for the schema's objects. Other values cannot be a call's arguments."""
        self._pointer = pointer
        if self._markup.repeats_key:
            self._values.clear()  # Each schema must report its own unmatched keys.
        ways: list[list[Symbol]] = []
        for shape in self._resolver.shapes((root,)):
            if shape.scalars is None and "object" in shape.wanted_types:
                self._report(shape, frozenset(["object"]))
                ways.append([self._object(shape)])
        return self._rules.shared(*ways)

    def containers(self, type_name: str, shape: Shape) -> list[int]:
        if self._markup.item is None:
            return self._json.containers(type_name, shape)
        return super().containers(type_name, shape)

    def _choices(self, shape: Shape) -> list[Symbol]:
        label = self._markup.label
        if not shape.facts and self._markup.item is None and label("string") == label("null"):
            # Whatever is written reads as a string, so the other types would only slow the masks.
            return [self._framed("string", self._scalars.string(shape))]
        return super()._choices(shape)

    def _spellings(self, scalar: Scalar, shape: Shape) -> list[Symbol]:
        name, value = scalar
        if name == "string":
            return [self._framed(name, rule) for rule in self._scalars.listed(value)]
        ways = spellings(scalar, shape)
        if self._markup.python_words and name not in NUMBERS:
            ways.append(literal(repr(value)))
        return [self._framed(name, self._rules.shared(*([way] for way in ways)))]

    def _framed(self, type_name: str, rule: int) -> int:
        markup = self._markup
        label = self._tag(markup.label("number" if type_name in NUMBERS else type_name))
        if type_name == "string":
            return self._rules.shared([label, rule])
        has_own_space = markup.item is not None and type_name in ("array", "object")
        space = "" if has_own_space or markup.repeats_key else self._space
        return self._rules.shared([label, space, rule, space, self._tag(markup.quoting.end)])

    def _member(self, key: str, value: int) -> list[Symbol]:
        markup = self._markup
        key = escape(key, {'"': "&quot;"}) if markup.escapes_keys else key
        closing = self._tag(f"</{key}>" * markup.repeats_key)
        opening = self._tag(markup.opening + key + markup.quoting.key_end)
        return [opening, self._space if markup.spaced_label else "", value, closing]

    def _other_member(self, keys: Dfa, named: list[str], value: int) -> list[Symbol] | None:
        markup, key = self._markup, self._scalars.other_key(keys, named)
        if key is None:
            return None
        closing: list[Symbol] = [self._tag("</"), key] if markup.repeats_key else []
        space = self._space if markup.spaced_label else ""
        return [self._tag(markup.opening), key, space, value, *closing]

    def _other_entry(self, shape: Shape, keys: list[str], names: Dfa) -> int | None:
        if not self._markup.repeats_key:
            return super()._other_entry(shape, keys, names)
        # No grammar can match an unknown key with its closing tag, so only ask for one on purpose.
        members = shape.values(Kind.MEMBERS)
        declared = [each for each in members if each.declared]
        if declared and not any(each.rest or each.patterns for each in declared):
            return None
        entry = super()._other_entry(shape, keys, names)
        if entry is not None:
            pointers = [fact.pointer for fact in shape.of(Kind.TYPE) if fact.pointer]
            self._unenforced.update(pointers[:1] or [self._pointer])
        return entry

    def _item(self, value: int) -> int:
        closing = self._tag("</item>" * self._markup.repeats_key)
        return self._rules.shared([self._tag(self._markup.item or ""), value, closing])

    def _tag(self, text: str) -> Symbol:
        """A rule of its own, so that its uses share their masks."""
        return text and self._rules.shared([literal(text), self._rules.empty])
