"""What a store adds to a step while a fleet writes to it. Steps come every 7 ms, at batch 32.

On "idle-gpu", the CUDA path runs down to the stand-in driver of perf/gpu/idle_gpu.py.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from perf.gpu import idle_gpu

_STEP_SECONDS = 0.007
_BATCH, _NODES = 32, 16


def measure(device: str, backend: str, replicas: int, seconds: float, turns: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        driver = idle_gpu.build_driver(Path(folder)) if device == "idle-gpu" else {}
        from perf.benchmarks.fleet.stores import empty_store, writing_fleet

        with empty_store(backend) as store, writing_fleet(store, replicas):
            command = [sys.executable, "-m", __name__, device, store, str(seconds), str(turns)]
            return json.loads(subprocess.check_output(command, env=os.environ | driver))


def _take_turns(device_name: str, store: str, seconds: float, turns: int) -> dict[str, Any]:
    """Each turn has a drafter of its own, so no thread runs beside the one that has no store."""
    is_idle = device_name == "idle-gpu"
    if is_idle:
        idle_gpu.install()
    import draftgram as dg
    from perf.benchmarks.fleet.stores import VOCAB

    device = idle_gpu.DEVICE if is_idle else torch.device("cpu")
    sampler = dg.Sampler(VOCAB, _BATCH, _NODES, device=device) if is_idle else None
    for slot in range(_BATCH if sampler else 0):
        sampler.add_request(slot, [1], dg.SamplingParams(temperature=0.8, top_k=50, top_p=0.9))
    rows: dict[str, list[dict[str, float]]] = defaultdict(list)
    for turn in range(turns):
        for name in sorted(("with", "without"), reverse=bool(turn % 2)):
            options = {"device": device, "history_store": store if name == "with" else None}
            with dg.Drafter(VOCAB, _BATCH, 16384, _NODES, **options) as drafter:
                rows[name].append(_turn(drafter, sampler, seconds))
    medians = {
        name: {key: round(float(np.median([row[key] for row in turns])), 3) for key in turns[0]}
        for name, turns in rows.items()
    }
    timed = [key for key in medians["without"] if key.endswith("_us")]
    ratios = {
        key: round(
            float(
                np.median(
                    [a[key] / b[key] for a, b in zip(rows["with"], rows["without"], strict=True)]
                )
            ),
            3,
        )
        for key in timed
    }
    return medians | {"ratios": ratios}


def _turn(drafter: Any, sampler: Any, seconds: float) -> dict[str, float]:
    steps, rng = int(seconds / _STEP_SECONDS), np.random.default_rng(0)
    for slot in range(_BATCH):
        drafter.add_request(slot, rng.zipf(1.2, 1000) % drafter.vocab_size)
    tokens = torch.from_numpy(rng.zipf(1.2, (steps, _BATCH, _NODES)) % drafter.vocab_size)
    # These rows gain 2,000 tokens a second in all, like the other replicas'.
    slots, counts = torch.arange(_BATCH), (torch.arange(_BATCH) < 14).int()
    logits = torch.empty(_BATCH, _NODES, drafter.vocab_size) if sampler else None
    inbox = drafter.history.sharing.inbox if drafter.history.sharing else None

    def free_the_inbox() -> None:
        if sampler and inbox:
            # The one write of a kernel that the host depends on.
            inbox._counter.reached[0] = inbox._counter._args.raw.first_row

    while True:
        try:
            drafter.history.synchronize(0.02)
            break
        except TimeoutError:
            free_the_inbox()
    before, samples = drafter.history.store_stats(), np.zeros((steps, 4))
    start, others = time.perf_counter(), time.process_time() - time.thread_time()
    for step, sample in enumerate(samples):
        time.sleep(max(start + step * _STEP_SECONDS - time.perf_counter(), 0))
        new, taken = tokens[step], inbox.taken_tokens if inbox else 0
        wall, cpu = time.perf_counter(), time.thread_time()
        tree = drafter.propose(slots)
        drafter.commit(slots, new, counts)
        drafting = time.thread_time()
        if sampler:
            sampler.verify(slots, tree, logits)
        sample[:3] = drafting - cpu, time.thread_time() - cpu, time.perf_counter() - wall
        sample[3] = inbox.taken_tokens - taken if inbox else 0
        free_the_inbox()
    elapsed, after = time.perf_counter() - start, drafter.history.store_stats()
    row = {
        "drafting_cpu_us": 1e6 * samples[:, 0].mean(),
        "step_cpu_us": 1e6 * samples[:, 1].mean(),
        "step_wall_us": 1e6 * samples[:, 2].mean(),
        "step_wall_p50_us": 1e6 * np.median(samples[:, 2]),
        "other_threads_cores": (time.process_time() - time.thread_time() - others) / elapsed,
    }
    if inbox:
        idle = samples[:, 3] == 0
        for name in ("taken_tokens", "dropped_incoming_tokens"):
            row[f"{name}_a_second"] = (after[name] - before[name]) / elapsed
        row["launches_a_step"] = np.count_nonzero(samples[:, 3]) / steps
        # Neighbouring steps share the machine's load, so this is steadier than the ratios.
        row["over_idle_steps_us"] = 1e6 * (samples[:, 1].mean() - samples[idle, 1].mean())
        row["tokens_a_step_p99"] = np.percentile(samples[:, 3], 99)
        row["lag_seconds"] = after["lag_seconds"]
    return row


if __name__ == "__main__":
    result = _take_turns(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
    print(json.dumps(result), flush=True)
    os._exit(0)  # CuPy would unload its modules through callbacks that no longer exist.
