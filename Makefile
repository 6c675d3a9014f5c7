# `make run` times the quick suite, and `make test` runs every check. `make self-test` checks the kernels on
# this machine's GPU. Each sets up .venv first.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every module of torch and JAX takes minutes, so Python compiles and keeps those that are used.
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE
# With a worker on every core, the spinning threads of NumPy and torch would only get in each other's way.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal

# Timing on a GPU needs torch, for cuBLAS. On a CPU it is one more peer, if it is there.
GPU_EXTRAS := [cuda,torch]
AMD_EXTRAS := $(if $(wildcard /dev/kfd),[rocm])
RUN_EXTRAS := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),$(GPU_EXTRAS),$(AMD_EXTRAS))

.PHONY: run self-test test test-all test-amd lint clean

run: $(VENV)/.run
	$(BIN)/tilewright bench --suite quick

self-test: $(VENV)/.run
	$(BIN)/tilewright info --self-test

test: lint
	$(PYTEST)

# Every case on every chip, where `make test` takes a sample.
test-all: lint
	TILEWRIGHT_TEST_ALL=1 $(PYTEST)

# The same for AMD's chips alone. The machine code runs if docs/amd.md's emulator is there.
test-amd: $(VENV)/.test
	TILEWRIGHT_TEST_ALL=1 $(PYTEST) tests/amd

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf $(VENV)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.$(RUN_EXTRAS)'
	touch $@

# uv is several times quicker, but only pip follows the settings that choose a build of torch, or a mirror.
$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(PIP) --no-deps uv torch==2.13.0
	$(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --editable '.[test]' || $(PIP) --editable '.[test]'
	touch $@
