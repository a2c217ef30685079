PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN = $(VENV)/bin
SELECT ?=

.PHONY: setup demo test lint bench

setup: $(VENV)/.has-$(EXTRAS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

demo: $(VENV)/.has-plot
	$(BIN)/python -m optaxx.demo $(ARGS)

test: setup
	$(BIN)/python -m pytest -q -n auto $(SELECT)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)
