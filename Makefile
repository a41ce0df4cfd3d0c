MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
GPU_PYTHON ?= 3.12
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet -c constraints.txt
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -rfEs
PLUGINS := $(dir $(wildcard plugins/*/pyproject.toml))
NATIVE := $(wildcard plugins/cpu/native/*.* plugins/cpu/native/*/*.*)

# The tests' libraries are installed without bytecode, and write it for the modules that are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup serve test test-all bench bench-all soak lint format wheels gpu-check docs
.PHONY: gpu-wheels surface toolchain

help: ## List these targets
	@awk -F':.*## ' '/^[a-z-]+:.*## /{printf "  make %-10s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: .venv/.built .venv/.dev ## Make .venv, install the dependencies and build the native kernels
	@# As pip does for a wheel. Without bytecode, start-up takes twice as long.
	@$(BIN)/python -m compileall -q core kits attention_backends plugins/*/engine_*

serve: .venv/.built ## Serve MODEL on 127.0.0.1:8000; ARGS adds flags
	$(BIN)/engine serve "$(MODEL)" $(ARGS)

test: lint ## Lint, then run the quick tests
	$(PYTEST) -m "not slow" $(ARGS)

test-all: lint ## Lint, then run every test
	$(PYTEST) $(ARGS)

bench: setup ## Measure real layer widths, or a given MODEL, against peers; ARGS=--help lists options
ifeq ($(origin MODEL),file)
	$(BIN)/python -m benchmarks.real_sizes $(ARGS)
else
	$(BIN)/python -m benchmarks.compare --model "$(MODEL)" $(ARGS)
endif

bench-all: setup ## Rerun and save every benchmark, then rewrite the figures in the docs
	$(BIN)/python -m benchmarks $(ARGS)

soak: setup ## Load a server of its own with good, bad and abandoned requests for ten minutes
	$(BIN)/python -m tools.soak --model "$(MODEL)" $(ARGS)

lint: setup ## Check style, types and imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=plugins/cuda:plugins/rocm:plugins/xpu $(BIN)/lint-imports

format: setup ## Rewrite the code in the project's style
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

wheels: .venv/.pip ## Build the sdist and wheel of engine and of each plugin into dist/
	$(INSTALL) --group wheels
	for project in . $(PLUGINS); do $(BIN)/pyproject-build --quiet --outdir dist $$project || exit; done

gpu-check: ## Check and time a GPU with PYTHON's own torch; installs nothing (docs/platforms.md)
	$(PYTHON) -m tools.gpu_check $(ARGS)

gpu-wheels: ## Download what gpu-check needs on an offline machine with Python GPU_PYTHON
	$(PYTHON) -m tools.gpu_check.wheels --python-version "$(GPU_PYTHON)" $(ARGS)

docs: setup ## Regenerate the pages of docs/ that come from the code
	$(BIN)/python -m docs.generate

surface: setup ## Rewrite the record of what is public, after adding to it (docs/compatibility.md)
	$(BIN)/python -m tools.surface $(ARGS)

# Says what is missing before anything is downloaded.
toolchain:
	@python=$$(test -x $(BIN)/python && echo $(BIN)/python || echo "$(PYTHON)"); \
	fail() { echo "$$*" >&2; exit 1; }; \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
		fail "$$python is not Python 3.11 or later. Name one that is, as in PYTHON=python3.12."; \
	test -f "$$($$python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" || \
		fail "$$python has no C headers. Install them (Debian and Ubuntu: python3-dev)."; \
	$${CXX:-c++} --version >/dev/null 2>&1 || \
		fail "There is no C++ compiler named $${CXX:-c++}. Install GCC 12 or later (Debian and Ubuntu: g++), or set CXX."

.venv/.pip: | toolchain
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	touch $@

# The usual torch for Linux is built for CUDA, and takes gigabytes. Without a GPU, ask for the CPU
# build: from the indexes that pip is set up for, or else from PyTorch's own.
TORCH := $(shell grep '^torch==' constraints.txt)
GPUS := $(wildcard /dev/nvidiactl /dev/kfd /dev/dxg)

.venv/.torch: constraints.txt | .venv/.pip
	@echo "Installing torch. The first set-up takes a few minutes."
ifeq ($(shell uname -s)$(GPUS),Linux)
	$(INSTALL) "$(TORCH)+cpu" 2>/dev/null || \
		$(INSTALL) "$(TORCH)+cpu" --extra-index-url https://download.pytorch.org/whl/cpu
else
	$(INSTALL) torch
endif
	touch $@

.venv/.built: .venv/.torch pyproject.toml $(NATIVE)
	$(INSTALL) --group build
	for tool in cmake ninja; do command -v $$tool >/dev/null || $(INSTALL) $$tool || exit; done
	$(INSTALL) --no-build-isolation -Cbuild-dir=build/native -e .
	touch $@

.venv/.dev: constraints.txt pyproject.toml plugins/xla/pyproject.toml | .venv/.built
	$(INSTALL) --no-compile --group dev -e plugins/xla
	$(INSTALL) --no-compile --upgrade --no-deps --target .venv/gpu-bindings --group gpu-bindings
	$(INSTALL) --no-compile --upgrade --no-deps --target .venv/quantizers --group quantizers
	touch $@
