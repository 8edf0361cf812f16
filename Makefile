PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# Some of the extra `capture` has no wheel on some platforms, so each library is tried by itself.
CAPTURE := import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["capture"])
add_captures = for library in $$($(1)/python -c '$(CAPTURE)'); do \
	$(1)/pip install --only-binary :all: "$$library" || echo "note: $$library is not installed; see the README"; done

.PHONY: install smoke test test-fast lint bench gpu-check test-oldest

install: $(READY)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	$(call add_captures,$(BIN))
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
	$(call add_captures,$(OLDEST)/bin)
	touch $@

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 $(ONLY)
