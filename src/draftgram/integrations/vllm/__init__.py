"""Drafts inside vLLM. The engine loads these modules by itself; none is public."""
