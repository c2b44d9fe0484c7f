"""vLLM's offline `LLM`, with its engine in the same process and in another."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.server import OFFLINE_ON_CPU, model_folder
from tests.engines.vllm.serving import CASES, CPU_ENGINE, text, tokens


@pytest.mark.parametrize("in_another_process", ["0", "1"])
def test_corpora_change_and_the_metrics_show_it(plain, tmp_path, in_another_process):
    (tmp_path / "ids.jsonl").write_text("[40001, 40002]\n")
    prompt = f"<|im_start|>user\n{CASES['story'][0]}<|im_end|>\n<|im_start|>assistant\n"
    script = Path(__file__).with_name("offline.py")
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": in_another_process}
    run = subprocess.run(
        [sys.executable, script, model_folder(), prompt, text(plain["story"]), "ids.jsonl"],
        env=os.environ | OFFLINE_ON_CPU | CPU_ENGINE | env,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, (run.stdout + run.stderr)[-8000:]
    seen = json.loads(run.stdout.partition("SEEN ")[2].partition("\n")[0])
    corpora, drafts = seen["report"]["corpora"], seen["report"]["drafts"]
    assert seen["tokens"] == tokens(plain["story"])
    assert seen["loaded"] == [3, 20, 3, 2] and "exists" in seen["refusal"]
    assert {name: info["pinned"] for name, info in corpora.items()} == {
        "story": False,
        "file": True,
    }
    assert corpora["story"]["accepted"] >= 10 and drafts["totals"]["steps"] <= 10
