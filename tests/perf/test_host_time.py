"""The host's benchmark needs no history, and compares with any version that it is given."""

import json

import pytest

from perf.benchmarks import host_time
from perf.benchmarks.sides import ROOT


@pytest.mark.parametrize("against", [[], ["--against", str(ROOT)]], ids=["alone", "side by side"])
def test_a_cpu_step_is_timed_with_its_calls(against, tmp_path):
    out = tmp_path / "out.json"
    host_time.main(["--calls", "cpu-step", "--rounds", "1", "--out", str(out), *against])
    calls = json.loads(out.read_text())["results"]["calls"]
    step = calls.pop("CPU step")
    assert set(calls) == {"CPU propose", "CPU verify", "CPU commit"}
    assert step["now_us"] >= sum(call["now_us"] for call in calls.values())
    assert ("ratio" in step) == bool(against)


def test_a_commit_that_the_clone_lacks_is_named():
    with pytest.raises(SystemExit, match=r"0123abc is neither .* --unshallow"):
        host_time.main(["--against", "0123abc"])
