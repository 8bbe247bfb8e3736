# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
TESTS ?=

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist loadfile
NATIVE := $(shell find custom_ops -type f -not -name '*.pyc')
FORMATTED = $(shell git ls-files '*.c' '*.cc' '*.h' '*.cu' '*.cuh')
# These compile an emulator or another processor's kernels, need the wheel, or trace many models.
SLOW_TESTS := tests/cuda tests/cpu/test_instruction_sets.py tests/manual/test_commands.py \
  tests/exporting/test_families.py tests/differential
HOST_TESTS := tests/hosts/outside # which .ci/checks/hosts.sh runs
CHECKS := $(wildcard .ci/checks/*.sh)

# nvcc takes minutes, so the environment's library has no CUDA kernels unless they are asked for.
INSTALL = $(PIP) install -q --config-settings=build-dir="$(ONNXQ_BUILD)/editable" \
  --config-settings=cmake.define.ONNXQ_CUDA=$(or $(ONNXQ_CUDA),OFF) -e

export PATH := $(BIN):$(PATH)
export ONNXQ_BUILD ?= $(CURDIR)/build
wheel gpu-check: export PATH := $(subst $(BIN):,,$(PATH))

.PHONY: demo test test-all slow-tests families wheel lint gpu-check clean $(CHECKS)

demo: $(VENV)/demo.stamp
	$(BIN)/python -m demo $(MODEL)

test: $(VENV)/test.stamp
	$(PYTEST) $(or $(TESTS),$(addprefix --ignore=,$(SLOW_TESTS) $(HOST_TESTS)))

# Each check leaves a core idle for much of its time, so they run in two lanes.
test-all: test wheel
	@$(MAKE) --no-print-directory --jobs=2 --output-sync --keep-going slow-tests $(CHECKS)

slow-tests: $(VENV)/test.stamp
	unset MAKEFLAGS; ONNXQ_LIBRARY="$(ONNXQ_BUILD)/wheel/staged/lib/libonnxq.so" \
	  $(PYTEST) $(SLOW_TESTS) tests/released

# test-all takes a share of the listed families; this takes all of them.
families: $(VENV)/test.stamp
	ONNXQ_FAMILIES=all $(PYTEST) tests/differential

$(CHECKS): $(VENV)/test.stamp
	@start=$$(date +%s); bash $@ && echo "== $@: $$(($$(date +%s) - start)) s"

wheel:
	PYTHON="$(PYTHON)" bash .ci/wheel.sh

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

# Runs offline in the Python that is at hand, which needs numpy and a CUDA build of torch.
gpu-check:
	$(PYTHON) -m tests.cuda.gpu_check

clean:
	rm -rf $(VENV) build dist out

# The CPU build of torch is a small part of the default one's size. It is taken from wheels that
# pip already knows of, else from PyTorch's own index; the default build is the last resort.
TORCH := torch==2.13.0
$(VENV)/torch.stamp:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "onnxq needs Python 3.11+")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) install -q --no-deps '$(TORCH)+cpu' 2> /dev/null \
	  || $(PIP) install -q --no-deps --retries 1 --timeout 15 '$(TORCH)' \
	       --index-url https://download.pytorch.org/whl/cpu 2> /dev/null \
	  || $(PIP) install -q torch
	touch $@

$(VENV)/demo.stamp: $(VENV)/torch.stamp pyproject.toml $(NATIVE)
	$(INSTALL) '.[cpu,export]'
	rm -f $(VENV)/test.stamp
	touch $@

$(VENV)/test.stamp: $(VENV)/torch.stamp pyproject.toml $(NATIVE)
	$(INSTALL) '.[dev]'
	$(PIP) install -q --no-deps -r tests/exporting/checkpoints/writers.txt
	touch $@ $(VENV)/demo.stamp
