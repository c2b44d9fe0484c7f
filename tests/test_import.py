"""Importing costs nothing, and the core works without the optional heavyweights."""

import os
import subprocess
import sys

import draftgram as dg

PUBLIC = dg.__all__
HEAVY = ("xgrammar", "triton", "cupy", "cuda.bindings", "transformers", "tvm_ffi", "fastapi")


def run(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_importing_every_public_name_builds_nothing_and_touches_no_gpu(tmp_path):
    script = f"""
import sys, threading, torch
by_torch = set(sys.modules)

def refuse(*args):
    raise AssertionError("asked about a GPU")

torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = refuse
spawned = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and spawned.append(args))
import draftgram
for name in {PUBLIC}:
    getattr(draftgram, name)
assert not (found := (set(sys.modules) - by_torch) & set({HEAVY})), found
assert not spawned, spawned
assert threading.active_count() == 1
"""
    run(script, DRAFTGRAM_CACHE_DIR=str(tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()


def test_drafting_and_free_sampling_work_without_xgrammar():
    run("""
import sys
sys.modules["xgrammar"] = sys.modules["transformers"] = None
import torch
import draftgram as dg

drafter = dg.Drafter(50, 1, 64, 4, device="cpu", history_bytes=1 << 20)
sampler = dg.Sampler(50, 1, 4, device="cpu")
drafter.add_request(0, [1, 2, 3, 1])
sampler.add_request(0, [1, 2, 3, 1], dg.SamplingParams(temperature=0))
slots = torch.tensor([0])
tree = drafter.propose(slots)
sampler.prepare(slots, tree)
out = sampler.verify(slots, tree, torch.eye(50)[tree.tokens % 3 + 1])
drafter.commit(slots, out.tokens, out.counts)
assert out.tokens[0, : out.counts[0]].tolist() == [2, 3, 1, 2][: out.counts[0]]
assert out.counts[0] > 0
""")
