"""Uses vLLM's offline `LLM` on a CPU, and prints what test_offline.py checks."""

import json
import sys

import serve  # noqa: F401  (adapts vLLM to the CPU)
from vllm import LLM, SamplingParams

import draftgram as dg
from draftgram.integrations.vllm import LLMDrafter


def main(model, prompt, story, corpus_file):
    llm = LLM(
        model,
        speculative_config={"method": "draftgram", "num_speculative_tokens": 4},
        dtype="float32",
        max_model_len=128,
        max_num_seqs=4,
        block_size=32,
        enforce_eager=True,
        kv_cache_memory_bytes=64 << 20,
        compilation_config={"custom_ops": ["none"]},
    )
    drafter, seen = LLMDrafter(llm), {}
    seen["loaded"] = [
        drafter.add_corpus("story", ["Something else."]),
        drafter.add_corpus("story", [story], replace=True),
        drafter.add_corpus("ids", [[5, 6, 7]]),
        drafter.add_corpus("file", corpus_file, pinned=True),
    ]
    try:
        drafter.add_corpus("ids", [[8]])
    except dg.CorpusError as error:
        seen["refusal"] = str(error)
    (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=20))
    drafter.remove_corpus("ids")
    seen |= {"tokens": list(output.outputs[0].token_ids), "report": drafter.report().to_json()}
    print("SEEN", json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
