"""These need an engine's own environment, and run only when named: see engines.mk."""

collect_ignore = ["sglang", "vllm"]
