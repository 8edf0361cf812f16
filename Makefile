PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# Some of the extra `capture` has no wheel on some platforms, so each library is tried by itself.
CAPTURE := import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["capture"])
add_captures = for library in $$($(1)/python -c '$(CAPTURE)'); do \
	$(1)/pip install --only-binary :all: $(2) "$$library" || echo "note: $$library is not installed; see the README"; done

.PHONY: install smoke test test-all test-fast lint bench gpu-check test-oldest

install: $(READY)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	$(call add_captures,$(BIN))
	touch $@

smoke: $(READY)
	$(BIN)/python tests/smoke.py

test: $(READY)
	$(BIN)/pytest -n 3 -m "not long"

test-all: $(READY)
	$(BIN)/pytest -n 3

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

# The lowest version of each library that pyproject.toml names. `make test-oldest TORCH=2.11.0` tries another torch.
TORCH ?= 2.9.0
OLDEST := .venv-torch-$(TORCH)

$(OLDEST)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	grep -oE '[A-Za-z_-]+>=[0-9a-z.]+' pyproject.toml | grep -vE '^torch(vision)?>' | sed 's/>=/==/' > $(OLDEST)/lowest.txt
	$(OLDEST)/bin/pip install -c $(OLDEST)/lowest.txt -r requirements.txt "torch==$(TORCH)"
	$(call add_captures,$(OLDEST)/bin,-c $(OLDEST)/lowest.txt)
	touch $@

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 -m "not long" $(ONLY)
