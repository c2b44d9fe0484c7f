"""Follows docs/guide/from-logs.md with a tiny model. tests/engines starts the real server."""

import json
import re
import shlex
from pathlib import Path

from fastapi import FastAPI
from fastapi.testclient import TestClient
from matplotlib.image import imread

import draftgram as dg
from draftgram.cli.main import main
from draftgram.integrations.http import corpus_router
from draftgram.integrations.serving.options import read_options
from draftgram.replay.step_times import StepTimes
from tests.integrations.transformers.models import tiny_model

PAGE = (Path(__file__).parent.parent / "docs/guide/from-logs.md").read_text()


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL))


def write_log(path, cities):
    def record(city):
        answer = f"Your parcel to {city} has left our depot, and should arrive within two days."
        turns = {"user": f"Where is my parcel to {city}?", "assistant": answer}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record(city)) + "\n" for city in cities))


def test_the_commands_lead_from_logs_to_metrics(tmp_path, monkeypatch, capsys, tokenizer):
    monkeypatch.chdir(tmp_path)
    tiny_model(vocab_size=len(tokenizer)).save_pretrained("model")
    tokenizer.save_pretrained("model")
    write_log(Path("last-week/monday.jsonl"), ["Ghent", "Porto", "Turin"])
    write_log(Path("today.jsonl"), ["Oslo", "Cork"])
    *commands, serve, scrape = map(shlex.split, blocks("sh").replace("\\\n", "").splitlines())

    gains = []
    for program, *arguments in commands:
        assert (program, main(arguments)) == ("draftgram", 0)
        out = capsys.readouterr().out
        if arguments[0] == "replay":
            gains.append(float(out.split()[0]))
            assert "steadily loaded vllm server" in out
    without_corpus, with_corpus = gains
    assert with_corpus > 2 * without_corpus
    assert imread("gains.png").std() > 0
    assert StepTimes(json.loads(blocks("json"))).most_tokens == 256

    options = read_options("DRAFTGRAM_VLLM", json.loads(serve[-1])["speculator_options"])
    with dg.Drafter(len(tokenizer), 1, 64, device="cpu", tokenizer=tokenizer) as drafter:
        for name, path in options.corpora.items():
            assert drafter.corpora.add(name, path) > 0
        app = FastAPI()
        app.include_router(corpus_router(drafter), prefix="/v1")
        metrics = TestClient(app).get("/" + scrape[-1].partition("/")[2]).text
    names = re.findall(r"`(draftgram_\w+)`", PAGE)
    assert names
    assert [name for name in names if f"# TYPE {name} " not in metrics] == []
