# `make bench TRACES=folder`. The folder is optional: perf/drafting.py says what it may hold.

TRACES ?=
RESULTS ?= perf/results
PEERS := build/peers

.PHONY: bench bench-peers

bench-peers: $(ENV) ## Install the benchmark peers under build/
	-$(MAKE) -k $(PEERS)/sglang/installed $(PEERS)/arctic/installed

PEER_PIP = $(PY) -m pip install -q --no-deps --no-compile --upgrade --target $(@D)

$(PEERS)/sglang/installed:
	$(PEER_PIP) sglang==1.0.1
	touch $@

$(PEERS)/vllm/installed:
	$(PEER_PIP) vllm==0.35.0
	touch $@

# Built beside the torch that is already there: an isolated build would download another.
$(PEERS)/arctic/installed:
	$(PY) -m pip install -q --upgrade --target $(PEERS)/tools \
		setuptools wheel cmake ninja nanobind==2.9.2 grpcio-tools
	PYTHONPATH="$(abspath $(PEERS)/tools)" PATH="$(abspath $(PEERS)/tools/bin):$$PATH" \
		$(PEER_PIP) --no-build-isolation arctic-inference==0.3.0
	touch $@
