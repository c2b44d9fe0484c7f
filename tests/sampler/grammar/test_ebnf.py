"""Users' EBNF: llama.cpp's forms are read, and automata change no rule's meaning."""

import random

import pytest
import xgrammar

import draftgram as dg
from draftgram.sampler.grammar.ebnf.automata import with_automata
from draftgram.sampler.grammar.foreign import well_formed
from draftgram.sampler.grammar.vocabulary import Vocabulary
from tests.sampler.grammar.tools import allows, allows_tokens, compiled, longest_tokens

WORDS = ["ab", "ba", "aab", " a", " b", "a ", "b(", ")a", "()", "^a", "abab", "a b", "))"]
PIECES = (b"<end>", b"<c>", *(text.encode() for text in [*"ab ()^é<c>", *WORDS]))
SMALL = Vocabulary(PIECES, frozenset([0, 1]), (0,))
PROSE = 'word ::= [ab]+ | [ab]+ "^" [ab]+\ngap ::= " "*\n'


def ebnf(text):
    return {"type": "ebnf", "ebnf": text}


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('root ::= | "a" | "b"', ["", "a"], ["ab"]),
        ('root ::= x "a"\nx ::= "b" | # or nothing\ny ::= "c"', ["a", "ba"], ["b"]),
        ('root ::= ("a" | | "b") (| "c") ("d" |) x\nx ::=', ["", "acd"], ["ab"]),
        ('root ::= "." . [.] ..', [".\n.é日"], ["..a..", "...."]),
        ('root ::= x.+\nx ::= "x"', ["xab"], ["x"]),
        ('root ::= x.y\nx.y ::= "a"\nx ::= "x"\ny ::= "y"', ["a"], ["x-y"]),
        ('root ::= true 1st\ntrue ::= "t"\n1st ::= "1"', ["t1"], ["t"]),
        (r'root ::= "\[\\]\]"', [r"[\]]"], ["[]]"]),
        ('root ::= "x" ("a" | "b"){2}+ "c"{,2}?', ["xab", "xabbacc"], ["xaba", "xabccc"]),
        (r'root ::= "\x20face" "\x4e2d" "\\x20face"', [r" face中\x20face"], [" faceN2d"]),
        ("root ::= <[97]> !<[97]>", ["ab"], ["aa", "bb"]),
        (r'root ::= ([\^a] "-"?)+', ["^-a"], ["b"]),
        (r'root ::= ([\^]+ "-")+', ["^^-"], ["a-"]),
    ],
)
@pytest.mark.parametrize("in_tag", [False, True])
def test_gbnf_is_read(text, good, bad, in_tag):
    tag = {"type": "structural_tag", "format": {"type": "grammar", "grammar": text}}
    grammar = compiled(tag if in_tag else ebnf(text))
    assert [each for each in good + bad if allows(grammar, each)] == good


def test_a_token_may_be_named_by_its_text():
    assert allows_tokens(compiled(ebnf('root ::= <c> "a"'), SMALL), [1, 2])
    with pytest.raises(dg.GrammarError, match="no token '<d>'"):
        compiled(ebnf("root ::= <d>"), SMALL)


def test_errors_keep_their_line():
    with pytest.raises(RuntimeError, match=r"line 3.*missing"):
        compiled(ebnf("root ::= | x\nx ::= . |\ny ::= missing"))


def random_rules(rng):
    names = ["root", "x", "y", "z"]

    def choice(later, depth):
        ways = [[element(later, depth) for _ in range(rng.randint(1, 3))] for _ in range(2)]
        return " | ".join(map(" ".join, ways[: rng.randint(1, 2)]))

    def element(later, depth):
        leaves = ['"a"', '"b "', "[ab]", "[^a]", r"[\^ ]", '""', *later, *later]
        rare = ['"<c>"', "Token(1)", 'Regex("ab?")', f'("(" {rng.choice(names)} ")")']
        text = rng.choice(rare if rng.random() < 0.08 else leaves)
        if depth and rng.random() < 0.2:
            text = f"({choice(later, depth - 1)})"
        return text + rng.choice(["", "", "", "*", "+", "?", "{1,3}"])

    def rule(index, name):
        loop = rng.choice(["", "", "", f' | "a" {name}', f' | {name} " "'])
        return f"{name} ::= {choice(names[index + 1 :], 1)}{loop}\n"

    return "".join(rule(*each) for each in enumerate(names))


def test_automata_give_the_masks_of_the_rules_that_they_replace():
    rng, replaced = random.Random(0), 0
    compiler = xgrammar.GrammarCompiler(SMALL.tokenizer_info(), max_threads=1, cache_enabled=False)
    mask = xgrammar.allocate_token_bitmask(1, len(PIECES))
    for _ in range(25):
        text = random_rules(rng)
        new = with_automata(text, SMALL, is_whole=True)
        replaced += new != text
        grammars = [compiler.compile_grammar(well_formed(each, SMALL)) for each in (text, new)]
        for _ in range(4):
            theirs, ours = map(xgrammar.GrammarMatcher, grammars)
            for _ in range(6):
                allowed = [t for t in range(1, len(PIECES)) if theirs.fork().accept_token(t)]
                ours.fill_next_token_bitmask(mask)
                assert [t for t in range(1, len(PIECES)) if mask[0, 0] >> t & 1] == allowed, text
                assert ours.is_completed() == theirs.is_completed(), text
                if not allowed:
                    break
                token = rng.choice(allowed)
                assert theirs.accept_token(token) and ours.accept_token(token)
    assert replaced > 15


@pytest.mark.parametrize(
    "root",
    [
        'root ::= ((word gap)+ ")")+',
        'root ::= (word gap){1,200} ")"',
        'root ::= (word gap){10,250} ")"',
        'root ::= "<c>"? (word gap)+ ")"',
        'root ::= (word gap)+ ")" | "(" root',
        'root ::= word gap word gap word ")" | "(" root ")"',
    ],
)
def test_words_with_optional_spaces_have_one_parse(root):
    def states(grammar):
        matcher = xgrammar.GrammarMatcher(grammar)
        assert all(map(matcher.accept_token, longest_tokens(SMALL, "ab" * 20)))
        return matcher._debug_print_internal_state().count("ParserState")

    text = f"{root}\n{PROSE}"
    plain = xgrammar.GrammarCompiler(SMALL.tokenizer_info()).compile_grammar(text)
    assert states(compiled(ebnf(text), SMALL).compiled) <= 8 < 20 <= states(plain)


def test_rules_with_attributes_are_left_alone():
    text = 'root ::= (x " "?)+\nx[lazy] ::= [ab]* "b"'
    assert with_automata(text, SMALL, is_whole=True) == text


def test_counts_within_counts_get_no_automaton_that_would_outlast_the_deadline():
    text = 'root ::= s{1,5}\ns ::= (w " "?){1,40} [.,] " "?\nw ::= [a-zA-Z]{1,20}'
    assert with_automata(text, SMALL, is_whole=True).count("\n") < 1500
