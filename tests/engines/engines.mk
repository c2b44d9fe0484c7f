# Real engines on the CPU, each in an environment of its own (about 3 GB). Too big for CI.

.PHONY: test-engines test-sglang test-vllm

# One after the other, even under -j: a server keeps the cores busy.
test-engines: ## Test inside real SGLang and vLLM servers
	$(MAKE) test-sglang
	$(MAKE) test-vllm

test-sglang: .venv-sglang/engine-installed ## Test inside a real SGLang server
test-vllm: .venv-vllm/engine-installed ## Test inside a real vLLM server

test-sglang test-vllm: test-%:
	PATH="$(CURDIR)/.venv-$*/bin:$$PATH" .venv-$*/bin/python -m pytest -q --timeout 1800 \
		tests/engines/$* $(ARGS)

.venv-sglang/engine-installed: $(wildcard tests/engines/sglang/requirements*.txt)
.venv-vllm/engine-installed: $(wildcard tests/engines/vllm/requirements*.txt)

.venv-%/engine-installed: tests/engines/%/setup.sh pyproject.toml
	PYTHON=$(PYTHON) sh $< .venv-$*
	touch $@
