PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install smoke test lint bench gpu-check

install: $(READY)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

smoke: $(READY)
	$(BIN)/python tests/smoke.py

test: $(READY)
	$(BIN)/pytest -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

gpu-check: $(READY)
	$(BIN)/python tests/gpu_check.py
