PYTHON ?= python3
BIN := .venv/bin

.PHONY: build demo test lint bench gpu-check check-installed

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

# Uses the installed torch and needs no network. The package goes in a folder of its own, so the
# environment is left as it was.
GPU_SITE := build/gpu-check
gpu-check:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("gpu-check needs a CUDA GPU")'
	$(MAKE) check-installed

check-installed:
	$(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation --upgrade --target $(GPU_SITE) .
	cp -r tests bench pyproject.toml $(GPU_SITE)
	cd $(GPU_SITE) && $(PYTHON) -m pytest -q -m 'not hub' tests; failed=$$?; \
	$(PYTHON) -m pytest -q bench --benchmark-json $(CURDIR)/gpu-check.json && exit $$failed
