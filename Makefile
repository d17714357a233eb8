PYTHON ?= python3
BIN := .venv/bin
EXTRAS ?= dev

.PHONY: build demo test lint bench sanitize gpu-check gpu-rehearse

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[$(EXTRAS)]'
	@# An oracle for tests and benchmarks. Its own requirements pin a `requests` from 2020.
	$(BIN)/pip install --no-deps torchattacks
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

# SAVE=FILE keeps the timings. AGAINST=FILE fails where one is more than SLOWER above those kept.
CASES ?= bench
SLOWER ?= 15%
bench: build
	$(BIN)/pytest -q $(CASES) $(if $(SAVE),--benchmark-json="$(SAVE)") \
	$(if $(AGAINST),--benchmark-compare="$(AGAINST)" --benchmark-compare-fail=min:$(SLOWER))

# The C++ kernels' tests under AddressSanitizer and UBSan, with GCC on Linux. They run in a copy, so
# the ordinary build stays as it is. Python itself is not instrumented, so the runtime is preloaded,
# with libstdc++ for it to find the exceptions.
SANITIZED := build/sanitize
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
KERNEL_TESTS := tests/ops $(addprefix tests/retrieval/test_,inputs.py metrics.py search.py)
sanitize: .venv/installed
	mkdir -p $(SANITIZED)
	cd $(SANITIZED) && rm -rf advfast csrc kernels tests
	cp -pR advfast csrc kernels tests setup.py pyproject.toml README.md LICENSE $(SANITIZED)
	cd $(SANITIZED) && NVCC= CXXFLAGS='-O1 -g1 $(SANITIZERS)' LDFLAGS='$(SANITIZERS)' \
	"$(abspath $(BIN))/python" setup.py -q build_ext --inplace
	cd $(SANITIZED) && ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	"$(abspath $(BIN))/python" -m pytest -q --capture=sys -k 'not triton and not compile' $(KERNEL_TESTS)

# These use the installed torch and need no network. The package goes in a folder of its own, so the
# environment is left as it was. CHECK takes further options, such as --only=step.
GPU_SITE := build/gpu-check
STARTED := $(shell date +%s)
gpu-rehearse: MODE := --rehearse --seconds=3600
gpu-check gpu-rehearse:
	@test -n "$(MODE)" || $(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
	"gpu-check needs a CUDA GPU; make gpu-rehearse runs on the CPU")'
	rm -rf $(GPU_SITE) gpu-check.json
	$(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation --target $(GPU_SITE) .
	cp -r tests pyproject.toml $(GPU_SITE)
	@# Or another project's installed `tests` would hide ours.
	touch $(GPU_SITE)/tests/__init__.py
	cd $(GPU_SITE) && $(PYTHON) -m tests.gpu.check --out="$(CURDIR)/gpu-check.json" \
	--since=$(STARTED) $(MODE) $(CHECK)
