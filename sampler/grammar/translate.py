"""Turns each format into EBNF for xgrammar, and says what is left unenforced. Runs in a worker."""

from __future__ import annotations

import json

from draftgram.kernels.errors import GrammarError
from draftgram.sampler.grammar.ebnf.automata import with_automata
from draftgram.sampler.grammar.ebnf.gbnf import from_gbnf
from draftgram.sampler.grammar.foreign import control_tokens, well_formed
from draftgram.sampler.grammar.formats import GrammarSpec
from draftgram.sampler.grammar.regexes import regex_ebnf
from draftgram.sampler.grammar.regular.ebnf import literal
from draftgram.sampler.grammar.schema.json_rules import schema_ebnf
from draftgram.sampler.grammar.tags import tag_ebnf
from draftgram.sampler.grammar.tool_calls import ToolRequest
from draftgram.sampler.grammar.vocabulary import Vocabulary
from draftgram.sampler.grammar.workers.builder import Translation

_POINTERS_SHOWN = 10


def translate(spec: GrammarSpec, vocabulary: Vocabulary) -> Translation:
    body = json.loads(spec.text)
    unenforced: list[str] = []
    match spec.kind:
        case "json_schema":
            ebnf, unenforced = schema_ebnf(
                body,
                spec.style,
                longest_token=vocabulary.longest_token,
                leading_space=vocabulary.prefix_space,
            )
        case "structural_tag":
            ebnf, unenforced = tag_ebnf(body, spec.style, vocabulary)
        case "tools":
            request = ToolRequest(body)
            ebnf, unenforced = tag_ebnf(request.tag(), spec.style, vocabulary, request.places)
            _refuse([pointer for pointer in unenforced if request.is_strict(pointer)])
        case "regex":
            ebnf, is_enforced = regex_ebnf(body, vocabulary.without_stops, is_whole=True)
            unenforced = [] if is_enforced else ["/regex"]
        case "choice":
            ebnf = "root ::= " + " | ".join(map(literal, body))
            ebnf = well_formed(ebnf, vocabulary.without_stops)
        case _:
            ebnf = with_automata(from_gbnf(body, vocabulary), vocabulary, is_whole=True)
            ebnf = well_formed(ebnf, vocabulary)
    if spec.strict:
        _refuse(unenforced)
    return Translation(ebnf, tuple(unenforced), control_tokens(ebnf, vocabulary))


def _refuse(unenforced: list[str]) -> None:
    if unenforced:
        more = len(unenforced) - _POINTERS_SHOWN
        listed = ", ".join(unenforced[:_POINTERS_SHOWN]) + f" and {more} more" * (more > 0)
        raise GrammarError(f"strict is set, but the masks cannot guarantee {listed}")
