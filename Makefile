PYTHON ?= python3
BIN := .venv/bin

.PHONY: build demo test lint bench gpu-check

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev]'
	touch $@

build: .venv/installed
	$(BIN)/python setup.py -q build_ext --inplace

demo: build
	$(BIN)/advfast demo

test: build
	$(BIN)/pytest -q

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: build
	$(BIN)/pytest -q bench
