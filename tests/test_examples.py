"""The engine in examples/continuous_batching.py gives what plain decoding would."""

import re

import pytest

import draftgram as dg
from examples.continuous_batching import Engine, Request, main

VOCAB = 411


def decode_plainly(engine, prompt, params):
    """One request, one token a step, with neither trees nor the model's cache."""
    table, sampler = engine.model.table, engine.sampler
    slots, tokens, status = table.new_zeros(1).long(), list(prompt), dg.Status.RUNNING
    sampler.add_request(0, prompt, params)
    while status == dg.Status.RUNNING:
        out = sampler.sample(slots, table[None, (7 * tokens[-2] + tokens[-1]) % len(table)])
        tokens.append(out.tokens.item())
        status = out.status.item()
    return tokens[len(prompt) :], status


@pytest.fixture
def make_engine(device):
    engines = []

    def make(**options):
        engines.append(Engine(VOCAB, device=device, **options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


def assert_served_as_alone(engine, requests):
    steps = engine.serve(requests)
    for request in requests:
        alone = decode_plainly(engine, request.prompt, request.params)
        assert (request.output, request.status) == alone
    return steps


def test_more_requests_than_slots_come_out_as_if_decoded_alone_in_fewer_steps(make_engine):
    def requests():
        return [
            Request(
                list(range(i, 2 * i + 2)),
                dg.SamplingParams(
                    temperature=i % 3,
                    seed=i,
                    max_tokens=1 + 7 * i,
                    stop_token_ids=range(40) if i % 4 == 3 else (),
                ),
            )
            for i in range(13)
        ]

    drafted = requests()
    steps = assert_served_as_alone(make_engine(), drafted)
    assert {request.status for request in drafted} == {dg.Status.STOPPED, dg.Status.LENGTH}
    assert steps < make_engine(nodes=1).serve(requests())


def test_requests_with_and_without_a_grammar_share_the_steps(make_engine):
    pytest.importorskip("xgrammar")
    from tests.sampler import decoding

    tokenizer = decoding.toy_tokenizer()
    grammars = [None, decoding.grammar("digits")] * 3
    requests = [
        Request([5, 6 + i], dg.SamplingParams(seed=i, max_tokens=20, grammar=grammar))
        for i, grammar in enumerate(grammars)
    ]
    assert_served_as_alone(make_engine(tokenizer=tokenizer), requests)
    for request in requests[1::2]:
        assert tokenizer.decode(request.output, skip_special_tokens=True).isdecimal()


def test_a_corpus_that_arrives_after_the_capture_is_drafted_from(make_engine):
    engine, params = make_engine(), dg.SamplingParams(temperature=3, seed=1, max_tokens=60)
    engine.drafter.corpora.add("answer", [decode_plainly(engine, [1, 2], params)[0]])
    assert assert_served_as_alone(engine, [Request([1, 2], params)]) < 30


def test_the_script_reports_the_same_tokens_in_fewer_steps(capsys):
    main()
    plain, drafted = re.findall(r"(\d+) tokens in (\d+) steps", capsys.readouterr().out)
    assert drafted[0] == plain[0] and int(drafted[1]) < int(plain[1])
