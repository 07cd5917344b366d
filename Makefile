# `make demo` and `make test` do all their own set-up.
PYTHON ?= python3
# The build of vLLM to install: cuda where there is an NVIDIA GPU, else cpu.
ENGINE ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)

export VLLM_NO_USAGE_STATS = 1
export DO_NOT_TRACK = 1
export LMCACHE_TRACK_USAGE = false
export HF_HUB_DISABLE_TELEMETRY = 1

UV = .tools/bin/uv
INSTALLED = .venv/.installed-$(ENGINE)
# The official wheel of the newest release. Its scheduler runs without a GPU.
NEWEST = 0.35.0
NEWEST_VLLM = .tools/vllm-$(NEWEST)
ON_NEWEST = PYTHONPATH=$(CURDIR)/$(NEWEST_VLLM) VLLM_TARGET_DEVICE=cpu
SIMULATE = OMP_NUM_THREADS=1 .venv/bin/python -m sim
SEEDS ?= 10000
FAST_TESTS = OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 tests

.PHONY: env demo test lint bench simulate admission-bench

env: $(INSTALLED)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv==0.13.15

$(INSTALLED): pyproject.toml | $(UV)
	$(UV) venv --quiet --system-certs --allow-existing .venv
	$(UV) pip install --system-certs --python .venv --exact --editable . --group dev --group $(ENGINE)
	rm -f .venv/.installed-*
	touch $@

$(NEWEST_VLLM)/.installed: | $(INSTALLED)
	$(UV) pip install --system-certs --python .venv --no-deps --target $(NEWEST_VLLM) vllm==$(NEWEST)
	touch $@

demo: env
	.venv/bin/kvresume demo

test: env $(NEWEST_VLLM)/.installed
	$(FAST_TESTS)
	$(ON_NEWEST) $(FAST_TESTS)
	$(SIMULATE) --seeds 260
	$(ON_NEWEST) $(SIMULATE) --seeds 130 --first 260
	.venv/bin/pytest e2e

lint: env
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: env
	OMP_NUM_THREADS=1 .venv/bin/python -m perf.copies
	OMP_NUM_THREADS=1 .venv/bin/python -m perf.restores
	.venv/bin/python -m perf.lookups
	OMP_NUM_THREADS=1 .venv/bin/python -m perf.control
	.venv/bin/python -m perf.engines

simulate: env
	$(SIMULATE) --seeds $(SEEDS) --admission on off

admission-bench: env
	$(SIMULATE).bench step-cost
	$(SIMULATE).bench throughput
