PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install smoke test test-fast lint bench gpu-check test-oldest

install: $(READY)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

smoke: $(READY)
	$(BIN)/python tests/smoke.py

test: $(READY)
	$(BIN)/pytest -n 2

test-fast: $(READY)
	$(BIN)/pytest -n 2 --no-launches

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

gpu-check: $(READY)
	$(BIN)/python tests/gpu_check.py $(ONLY)

# The oldest libraries that we promise. `make test-oldest TORCH=2.11.0` tries another torch.
TORCH ?= 2.9.1
OLDEST := .venv-torch-$(TORCH)

$(OLDEST)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -r requirements.txt "torch==$(TORCH)" "accelerate==1.15.*" "transformers==5.21.*"
	touch $@

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 $(ONLY)
