# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
TESTS ?=

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip
NATIVE := $(shell find custom_ops -type f -not -name '*.pyc')
FORMATTED = $(shell git ls-files '*.c' '*.cc' '*.h' '*.cu' '*.cuh')

export PATH := $(BIN):$(PATH)

.PHONY: demo test lint gpu-check clean

demo: $(VENV)/demo.stamp
	$(BIN)/python -m demo $(MODEL)

test: $(VENV)/test.stamp
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist loadfile $(TESTS)

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

# Runs offline in the Python that is at hand, which needs numpy and a CUDA build of torch.
gpu-check: export PATH := $(subst $(BIN):,,$(PATH))
gpu-check:
	$(PYTHON) -m tests.cuda.gpu_check

clean:
	rm -rf $(VENV) build out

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

# The demo runs on the CPU, so it does not wait for nvcc.
$(VENV)/demo.stamp: $(VENV)/torch.stamp pyproject.toml $(NATIVE)
	ONNXQ_CUDA=OFF $(PIP) install -q -e '.[cpu,export]'
	rm -f $(VENV)/test.stamp
	touch $@

$(VENV)/test.stamp: $(VENV)/torch.stamp pyproject.toml $(NATIVE)
	$(PIP) install -q -e '.[dev]' -Ccmake.define.ONNXQ_WERROR=ON
	$(PIP) install -q --no-deps -r tests/exporting/checkpoints/writers.txt
	touch $@ $(VENV)/demo.stamp
