"""`draftgram history`, `corpus build` from a store, the metrics, and a store of format 1."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import draftgram as dg
from draftgram.cli.main import main
from draftgram.integrations.metrics import metric_families
from draftgram.integrations.reports import CorpusReport
from tests.corpus.fleet.tools import TEXTS, Tokenizer, decode, recites, stored, synchronize
from tests.corpus.store.tools import wait_until
from tests.corpus.test_history_save import mode_of
from tests.drafter.tools import VOCAB, respond, small_drafter

DATA = Path(__file__).with_name("data")


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main([*map(str, arguments)]) == status
        return capsys.readouterr()[bool(status)]

    return run


@pytest.fixture
def drafter(store, replica):
    """Has written two responses side by side in fragments, and one in another namespace."""
    drafter = replica(store)
    for _ in zip(
        decode(drafter, TEXTS[0], 1, namespace="a"),
        decode(drafter, TEXTS[1], 2, namespace="a"),
        strict=True,
    ):
        synchronize(drafter)
    respond(drafter, TEXTS[2], namespace="b")
    synchronize(drafter)
    return drafter


def test_info_and_clear(store, drafter, run):
    def counts(*options):
        facts = json.loads(run("history", "info", store, "--json", *options))
        return [facts[name] for name in ("namespaces", "responses", "tokens")]

    assert f"vocab size       {VOCAB}\n" in run("history", "info", store)
    assert (counts(), counts("--namespace", "b"), counts("--namespace", "")) == (
        [2, 3, 120],
        [1, 1, 40],
        [0, 0, 0],
    )
    assert run("history", "clear", store, "--namespace", "a").endswith("erased 80 tokens\n")
    assert counts() == [1, 1, 40]
    wait_until(lambda: not recites(drafter, TEXTS[0], namespace="a"))
    assert run("history", "clear", store).endswith("erased 40 tokens\n")
    assert counts() == [0, 0, 0]


@pytest.mark.parametrize("command", ["info", "clear"])
def test_a_command_creates_no_store(store, run, command):
    for _ in range(2):
        assert "there is no history store at" in run("history", command, store, status=1)


def test_a_store_that_is_down_is_one_line(server, run):
    server.kill()
    assert run("history", "info", server.url, status=1).count("\n") == 1


@pytest.mark.parametrize("command", ["history", "history info store", "corpus info"])
@pytest.mark.parametrize("url", ["unix://me:s3cret@x@{}/none", "unix://{}/none?password=s3cret"])
def test_a_misplaced_url_comes_back_without_its_password(command, url, tmp_path, capsys):
    with suppress(SystemExit):
        main([*command.split(), url.format(tmp_path)])
    complaint = capsys.readouterr().err
    assert "***" in complaint
    assert "s3cret" not in complaint


def test_a_corpus_is_built_from_a_namespace_or_from_all(store, drafter, run, tmp_path):
    index, more = tmp_path / "index.safetensors", tmp_path / "more.jsonl"
    assert "80 tokens" in run("corpus", "build", store, "--namespace", "a", "-o", index)
    assert json.loads(run("corpus", "info", index, "--json"))["documents"] == 2
    assert mode_of(index) == 0o600
    with small_drafter("cpu") as cold:
        cold.corpora.add("past", index)
        assert [recites(cold, text) for text in TEXTS[:3]] == [True, True, False]
    more.write_text(json.dumps(TEXTS[3]))
    assert "160 tokens" in run("corpus", "build", f"{store}?max_age=1d", more, "-o", index)
    build = "corpus", "build", "-o", index, "--vocab-size", 2000
    assert "another vocabulary" in run(*build, store, status=1)
    assert "only a history store" in run(*build, more, "--namespace", "a", status=2)


def test_a_corpus_keeps_the_stores_tokenizer(file_store, replica, run, tmp_path):
    index = tmp_path / "index.safetensors"
    with replica(file_store, tokenizer=Tokenizer("first")) as drafter:
        respond(drafter, TEXTS[0])
    run("corpus", "build", file_store, "-o", index)
    assert replica(None, tokenizer=Tokenizer("first")).corpora.add("past", index) == 40
    with pytest.raises(dg.CorpusError, match="another tokenizer"):
        replica(None, tokenizer=Tokenizer("second")).corpora.add("past", index)


def test_a_build_names_a_store_that_is_missing(file_store, run, tmp_path):
    complaint = run("corpus", "build", file_store, "-o", tmp_path / "index", status=1)
    assert f"{file_store}: No such file" in complaint


def test_metrics_cross_processes_and_combine(file_store, replica):
    first, second = replica(file_store), replica(file_store)
    respond(first, TEXTS[0])
    respond(second, TEXTS[1][:5])
    synchronize(first, second, first)
    reports = [
        CorpusReport.from_json(json.loads(json.dumps(CorpusReport.of(d).to_json())))
        for d in (first, second)
    ]

    def shown(report):
        samples = [sample for family in metric_families(report) for sample in family.samples]
        prefix = "draftgram_history_store_"
        return {s.name.removeprefix(prefix): s.value for s in samples if s.name.startswith(prefix)}

    metrics = shown(CorpusReport.combined(reports))
    assert [metrics[name] for name in ("sent_tokens_total", "taken_tokens_total", "connected")] == [
        45,
        45,
        1,
    ]
    assert len(metrics) == len(first.history.store_stats())
    assert shown(CorpusReport.of(small_drafter("cpu"))) == {}


def check_format_1(store, replica):
    """The data was written by the release that brought format 1. Never write it again."""
    drafter, texts = replica(f"{store}?max_age=36500d"), [[*range(100, 140)], [*range(500, 800)]]
    respond(drafter, TEXTS[0], namespace="new")
    synchronize(drafter)
    assert [stored(store, name) for name in ("", "tenant", "new")] == [
        [text] for text in (*texts, TEXTS[0])
    ]
    assert recites(drafter, texts[0])
    assert recites(drafter, texts[1], namespace="tenant")


def test_a_file_of_format_1_opens(file_store, replica):
    shutil.copy(DATA / "store-v1.db", file_store)
    check_format_1(file_store, replica)


def test_a_stream_of_format_1_opens(server, replica):
    saved, client = json.loads((DATA / "store-v1-redis.json").read_text()), server.client()
    client.hset("draftgram:{default}:header", mapping=saved["header"])
    for position, first, record in saved["records"]:
        fields = {"first": first, "record": bytes.fromhex(record)}
        client.xadd("draftgram:{default}:records", fields, position)
    check_format_1(server.url, replica)
