PYTHON ?= python3
BIN := .venv/bin
EXTRAS ?= dev

.PHONY: build demo test test-slow lint bench sanitize gpu-check gpu-rehearse FORCE
.PHONY: portability compilers check-oldest check-clang check-arm

# Rewritten only when EXTRAS changes.
.venv/extras: FORCE
	@mkdir -p .venv
	@echo '$(EXTRAS)' | cmp -s - $@ || echo '$(EXTRAS)' > $@

.venv/installed: pyproject.toml .venv/extras
	$(PYTHON) -m venv .venv
	@# With pip's own copies of these, `make build` would see other headers and compile again.
	$(BIN)/pip install --upgrade ninja pybind11 setuptools
	$(BIN)/pip install --no-build-isolation -e '.[$(EXTRAS)]'
	@# An oracle for tests and benchmarks. Its own requirements pin a `requests` from 2020.
	$(BIN)/pip install --no-deps torchattacks
	touch $@

build: .venv/installed
	$(BIN)/python setup.py -q build_ext --inplace

demo: build
	$(BIN)/advfast demo

# A process for each core, with one thread each. A file stays in one, which makes its fixtures once.
CORES ?= $(shell OMP_NUM_THREADS= nproc 2>/dev/null || echo auto)
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=$(CORES) --maxprocesses=8 --dist=loadfile
test: build
	$(PYTEST) -m 'not slow'

test-slow: build
	$(PYTEST) -m slow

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

# The checks below build in a copy, so that the ordinary build stays as it is.
# $(call build_copy,VARIABLES) makes build/TARGET, compiled with those variables.
COPY = build/$@
VENV_PYTHON := "$(abspath $(BIN))/python"
define build_copy
mkdir -p $(COPY)
cd $(COPY) && rm -rf advfast csrc kernels tests
cp -pR advfast csrc kernels tests setup.py pyproject.toml README.md LICENSE $(COPY)
ln -s ../kernels $(COPY)/advfast/kernels
cd $(COPY) && NVCC= $(1) $(VENV_PYTHON) setup.py -q build_ext --inplace
endef
KERNEL_TESTS := tests/ops tests/engine/test_region.py tests/engine/test_tokens.py \
	$(addprefix tests/retrieval/test_,inputs.py metrics.py search.py)
ONLY_CPP := -k 'not triton and not compile and not reference'
# The highest level worth compiling only to run it.
OWN_SIMD := ADVFAST_BUILD_SIMD=$$(cd "$(CURDIR)" && $(VENV_PYTHON) -c \
	'from advfast.native import simd_level; print(simd_level())')

# The C++ kernels' tests under AddressSanitizer and UBSan, with GCC on Linux. Python itself is not
# instrumented, so the runtime is preloaded, with libstdc++ for it to find the exceptions.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: .venv/installed
	$(call build_copy,$(OWN_SIMD) CXXFLAGS='-O1 -g1 $(SANITIZERS)' LDFLAGS='$(SANITIZERS)')
	cd $(COPY) && ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(VENV_PYTHON) -m pytest -q --capture=sys $(ONLY_CPP) $(KERNEL_TESTS)

# The oldest tools that we support, and another CPU. Low optimisation keeps these quick.
portability: check-oldest check-clang check-arm

compilers:
	@which g++-11 clang++-14 aarch64-linux-gnu-g++ qemu-aarch64 >/dev/null || { apt-get update -qq && \
	apt-get install -qqy --no-install-recommends g++-11 clang-14 g++-aarch64-linux-gnu qemu-user; }

# From conda-forge, since PyPI's torch brings 4 GB of CUDA libraries. Triton is the one it pins,
# whose interpreter needs a NumPy of its time.
OLDEST := $(abspath build/oldest-torch)
$(OLDEST)/installed: pyproject.toml
	micromamba create -qy -p $(@D) -c conda-forge pip 'pytorch=2.9=cpu_generic*' 'torchvision=*=cpu*' \
	'numpy<2.4' python=$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
	$(PYTHON) -c 'import sys, tomllib; \
	print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
	< pyproject.toml > $(@D)/requirements.txt
	$(@D)/bin/pip install -q --no-compile -r $(@D)/requirements.txt triton==3.5.0 pytest hypothesis
	touch $@

OLD_TORCH_TESTS := tests/test_scoring_conditions.py tests/engine/test_workarounds.py \
	tests/gpu/test_replay.py::test_the_loss_compiles_to_one_graph_with_the_fused_ops \
	tests/gpu/test_binaries.py::test_training_moves_pixels_as_vectors \
	tests/retrieval/test_cuda_build.py::test_triton_kernels_compile_for_gpus
check-oldest: .venv/installed compilers $(OLDEST)/installed
	$(call build_copy,CXX=g++-11 CXXFLAGS='-O1 -Werror')
	cd $(COPY) && $(OLDEST)/bin/python -m pytest -q $(KERNEL_TESTS) $(OLD_TORCH_TESTS)

check-clang: .venv/installed compilers
	$(call build_copy,CXX=clang++-14 CXXFLAGS='-O1 -Werror -Wno-pass-failed')
	cd $(COPY) && $(VENV_PYTHON) -m pytest -q $(ONLY_CPP) $(KERNEL_TESTS)

ARM := aarch64-linux-gnu
check-arm: .venv/installed compilers
	$(call build_copy,CXX=$(ARM)-g++ CXXFLAGS='-O1 -Werror' ADVFAST_BUILD_SIMD=portable)
	cd $(COPY) && $(ARM)-g++ -std=c++20 -Icsrc tests/cross/kernels.cpp -o arm-kernels \
	$$(find build -name '*.cpp*.o') -lgomp
	KERNELS="qemu-aarch64 -L /usr/$(ARM) '$(abspath $(COPY))/arm-kernels'" \
	$(BIN)/pytest -q tests/cross/check_kernels.py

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
