"""Compiles each format with xgrammar, and says what is left unenforced. Runs in a worker."""

from __future__ import annotations

import json
import re

import xgrammar

from draftgram.kernels.errors import GrammarError
from draftgram.sampler.grammar.formats import Source
from draftgram.sampler.grammar.schema.ebnf import literal
from draftgram.sampler.grammar.schema.json_rules import schema_ebnf
from draftgram.sampler.grammar.tags import translate_tag

_POINTERS_SHOWN = 10


def compile_source(
    compiler: xgrammar.GrammarCompiler, source: Source
) -> tuple[xgrammar.CompiledGrammar, tuple[str, ...]]:
    body = json.loads(source.text)
    unenforced: list[str] = []
    match source.kind:
        case "json_schema":
            body, unenforced = schema_ebnf(body, source.style)
        case "structural_tag":
            body, unenforced = translate_tag(body, source.style)
        case "choice":
            body = "root ::= " + " | ".join(map(literal, body))
        case "regex":
            # xgrammar would read \A or \Z as a plain letter, and only log a warning.
            for escape in re.findall(r"\\.", body):
                if escape[1].isalpha() and escape[1] not in "dDwWsSfnrtvuUxcbBpPk":
                    raise GrammarError(f"the escape {escape} is not supported")
            body = xgrammar.Grammar.from_regex(body)
    if source.strict and unenforced:
        more = len(unenforced) - _POINTERS_SHOWN
        listed = ", ".join(unenforced[:_POINTERS_SHOWN]) + f" and {more} more" * (more > 0)
        raise GrammarError(f"strict is set, but the masks cannot guarantee {listed}")
    if source.kind == "structural_tag":
        compiled = compiler.compile_structural_tag(body)
    else:
        compiled = compiler.compile_grammar(body)
    _check_first_token(compiled)
    return compiled, tuple(unenforced)


def _check_first_token(compiled: xgrammar.CompiledGrammar) -> None:
    matcher = xgrammar.GrammarMatcher(compiled)
    mask = xgrammar.allocate_token_bitmask(1, compiled.tokenizer_info.vocab_size)
    matcher.fill_next_token_bitmask(mask)
    if not matcher.is_completed() and not mask.any():
        raise GrammarError("no token of this vocabulary can begin it")
