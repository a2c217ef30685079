PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
TESTS ?= not slow and not thorough
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --dist worksteal

# Setup compiles nothing ahead, so each of the tests' many processes would do it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-twins test-sanitized test-clang lint docs notebooks bench accelerators figures test-accelerators

setup: $(VENV)/.has-$(EXTRAS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml setup.py $(wildcard optaxx/_tables/kernels/*.cc optaxx/_tables/kernels/*.h) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

demo: $(VENV)/.has-plot
	$(BIN)/python -m optaxx.demo $(ARGS)

# Twice, because JAX fixes its number of devices when it starts.
test: setup
	$(PYTEST) -m '$(TESTS)' --ignore tests/devices --ignore tests/backends/test_accelerators.py $(ARGS)
	JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=8 $(PYTEST) -m '$(TESTS)' tests/devices $(ARGS)

# The sparse tests again, as they run where the native kernels could not be built.
test-twins: setup
	$(PYTEST) -m 'not slow' --kernels=none tests/sparse tests/tables tests/gradients/test_sparse*.py \
		tests/state/test_hints.py tests/rules/test_adagrad.py \
		tests/backends/test_costs.py tests/backends/test_memory.py $(ARGS)

# The kernels' tests, on a build with GCC's AddressSanitizer and UBSan. Python itself leaks.
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all
test-sanitized: setup
	CC=gcc CXX=g++ CXXFLAGS='$(SANITIZERS)' LDFLAGS='$(SANITIZERS)' \
		$(BIN)/python -m pip install --quiet --no-deps --upgrade --target build/sanitized .
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -m pytest -q -m 'not slow' --capture=sys \
		--kernels="$$(ls $(CURDIR)/build/sanitized/optaxx/_tables/kernels/_rows*.so)" \
		tests/tables/test_kernel_results.py $(ARGS)

# The kernels' tests, on a build by Clang with the headers of the environment's own jaxlib.
CLANG ?= clang++
test-clang: setup
	$(BIN)/python -m pip install --quiet 'setuptools>=77'
	CC=$(CLANG) CXX=$(CLANG) $(BIN)/python -m pip install --quiet --no-build-isolation --no-deps \
		--upgrade --target build/clang .
	$(PYTEST) -m 'not slow' --kernels="$$(ls $(CURDIR)/build/clang/optaxx/_tables/kernels/_rows*.so)" \
		tests/tables/test_kernel_results.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

docs: setup
	$(BIN)/mkdocs build --strict

notebooks: setup
	$(BIN)/jupyter-execute --inplace notebooks/*.ipynb

bench:
	$(MAKE) setup EXTRAS=bench
	$(BIN)/python -m benchmarks $(ARGS)

# XLA's GPU and TPU compilers get an environment of their own, on Python 3.12 or later, and no
# network if the system allows that.
COMPILERS ?= gpu-compiler,tpu-compiler
APART = VENV=.venv-accelerators EXTRAS=$(COMPILERS)
OFFLINE = $(shell unshare -rn true 2>/dev/null && echo unshare -rn) .venv-accelerators/bin/python

accelerators:
	$(MAKE) setup $(APART)
	$(OFFLINE) -m benchmarks.accelerators $(ARGS)

figures:
	$(MAKE) bench ARGS=--write
	$(MAKE) accelerators ARGS=--write

test-accelerators:
	$(MAKE) setup $(APART)
	$(OFFLINE) -m pytest -q -n auto --dist worksteal --noconftest -p benchmarks.accelerators \
		tests/backends/test_accelerators.py $(ARGS)
