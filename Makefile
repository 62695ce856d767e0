# Every target sets up what it needs, in a virtual environment in this folder.
#
#   PYTHON=python3.13             another interpreter, in an environment of its own
#   ENGINE=onnxruntime==1.24.1    another build of ONNX Runtime, put ahead of the environment's
#   JOBS=0                        the processes that run tests; 0 is for a debugger
#   ARGS='-x tests/cli'           more arguments for pytest, the benchmarks or the demo

PYTHON ?= python3
ENGINE ?=
JOBS ?= auto
ARGS ?=

ifeq ($(PYTHON),python3)
VENV := .venv
else
VENV := .venv-$(shell '$(PYTHON)' -VV | cksum | cut -d ' ' -f 1)
endif

ifneq ($(ENGINE),)
OVERLAY := $(VENV)/engine-$(shell echo '$(ENGINE)' | cksum | cut -d ' ' -f 1)
export PYTHONPATH := $(CURDIR)/$(OVERLAY)
endif

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --maxprocesses 4 --dist worksteal
ANYIO := -o trio_mode=false --anyio-mode=auto
CORE := CMakeLists.txt $(shell find native)
NATIVE = $(shell git ls-files '*.c' '*.h' '*.cpp' '*.hpp' '*.cu')
OLDEST := $(shell sed -n 's/.*"onnxruntime>=\([0-9.]*\).*/\1/p' pyproject.toml)
# Other files import the onnxruntime module, which cannot share the CUDA provider with opstage.
GPU_TESTS := tests/cuda tests/device/test_conformance.py

export ORT_DISABLE_TELEMETRY ?= 1
# The tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup demo test test-slow test-oldest test-cuda test-emulated lint format bench bench-quick stress \
	survey gpu sanitize mutate check-abi check-release check-git clean
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F '|' '{printf "%-14s %s\n", $$1, $$2}'

setup: $(VENV)/test.ready ## Only build the core and install what the tests need

demo: $(VENV)/demo.ready ## Semantic search with MiniLM, through two native ops of one name
	$(BIN)/python examples/semantic_search/search.py $(ARGS)

# Run the tests that match a mark on trio, and the async ones again on asyncio and uvloop.
# A second argument narrows the search. pytest's status is 5 when there are none.
define on_every_loop
	$(PYTEST) -m '$(1)' $(2) $(ARGS)
	$(PYTEST) -m '$(1) and not trio_only' $(ANYIO) -k 'asyncio or uvloop' $(2) $(ARGS) || [ $$? = 5 ]
endef

test: $(VENV)/test.ready ## The test suite, on trio, asyncio and uvloop
	$(call on_every_loop,not slow and not gpu)

test-slow: $(VENV)/test.ready $(VENV)/ray.ready ## The long tests, with the ONNX standard's node cases
	$(call on_every_loop,slow and not gpu)

test-oldest: ## The test suite on the oldest supported ONNX Runtime, mostly on trio
ifeq ($(ENGINE),)
test-oldest:
	$(MAKE) test-oldest ENGINE=onnxruntime==$(OLDEST)
else
test-oldest: $(VENV)/test.ready
	$(PYTEST) -m 'not slow and not gpu' $(ARGS)
	$(PYTEST) -m 'not slow and not gpu and not trio_only' $(ANYIO) -k asyncio tests/actors tests/life
endif

test-cuda: ## The GPU tests with no GPU: the real CUDA provider, over a simulated driver
ifeq ($(ENGINE),)
test-cuda:
	$(MAKE) test-cuda ENGINE=onnxruntime-gpu
else
test-cuda: PYTEST := OPSTAGE_SIMULATED_GPU=1 LD_LIBRARY_PATH='$(CURDIR)/$(OVERLAY)/simulator' $(PYTEST)
test-cuda: $(VENV)/test.ready
	$(BIN)/python -m tests.cuda.simulator $(OVERLAY)/simulator
	$(call on_every_loop,gpu,$(GPU_TESTS))
endif

lint: $(VENV)/lint.ready ## ruff, strict mypy and clang-format
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/lint.ready ## Format all sources
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: $(VENV)/$(if $(filter precision,$(ARGS)),peers,bench).ready ## A benchmark against its peers; ARGS=--help lists them
	$(BIN)/python -m bench $(ARGS)

bench-quick: $(VENV)/bench.ready ## A smoke run of every benchmark that needs no GPU or PyTorch
	$(BIN)/python -m bench all --quick

stress: $(VENV)/test.ready ## Mixed concurrent operations, checked for wrong answers and leaks
	$(BIN)/python -m bench stress $(ARGS)

# It has an environment of its own, since transformers needs an older tokenizers than the demo does.
survey: ## Batch PyTorch exports and public models, and check every answer; installs PyTorch
	$(MAKE) VENV=$(VENV)-survey $(VENV)-survey/survey.ready
	$(VENV)-survey/bin/python -m bench survey $(ARGS)

gpu: ## The GPU tests and benchmark, on onnxruntime-gpu; skipped with no NVIDIA GPU
ifeq ($(shell nvidia-smi -L 2>/dev/null | grep ^GPU),)
gpu:
	@echo 'Skipped: nvidia-smi lists no GPU, or there is no NVIDIA driver.'
else ifeq ($(ENGINE),)
gpu:
	$(MAKE) gpu ENGINE='onnxruntime-gpu[cuda,cudnn]'
else
gpu: $(VENV)/test.ready
	$(call on_every_loop,gpu,$(GPU_TESTS))
	$(BIN)/python -m bench cuda
endif

sanitize: $(VENV)/test.ready ## The core under the Address, Undefined and Thread sanitizers
	$(BIN)/python .ci/sanitize.py $(ARGS)

mutate: $(VENV)/test.ready ## Break each central guarantee in a copy, and see that a test fails
	$(BIN)/python .ci/mutate.py $(ARGS)

test-emulated: $(VENV)/test.ready ## The kernels of every instruction set, on AVX2; needs micromamba
	test -d build/simde/include || micromamba create -q -y -p '$(CURDIR)/build/simde' -c conda-forge simde
	PATH='$(CURDIR)/$(BIN)':$$PATH cmake -B build/emulated -G Ninja -DCMAKE_BUILD_TYPE=Release \
		-DPython_EXECUTABLE='$(CURDIR)/$(BIN)/python' -DOPSTAGE_EMULATE='$(CURDIR)/build/simde/include'
	$(BIN)/cmake --build build/emulated
	SANITIZED_CORE=$$(ls '$(CURDIR)'/build/emulated/_core*.so) PYTHONPATH=.ci/sanitize:$$PYTHONPATH \
		$(PYTEST) tests/tuned $(ARGS)

check-abi: ## Our declarations against ONNX Runtime's header; needs micromamba
	test -d build/onnxruntime/include || micromamba create -q -y -p '$(CURDIR)/build/onnxruntime' \
		--no-deps -c conda-forge 'onnxruntime-cpp=1.24.2=*cpu'
	$(CXX) -std=c++17 -fsyntax-only -Ibuild/onnxruntime/include/onnxruntime/core/session .ci/check_abi.cpp

check-release: $(VENV)/release.ready ## Build the archive and the wheel in dist/, and try them
	$(BIN)/python -m pytest -m 'not slow' .ci/test_release.py $(ARGS)

check-git: $(VENV)/release.ready ## Install the last commit by its git URL, and run the tutorial
	$(BIN)/python -m pytest -m slow .ci/test_release.py $(ARGS)

clean: ## Remove the environments and builds
	rm -rf .venv .venv-* build dist

# The build tools stay in the environment, so that a rebuild compiles only what changed.
$(VENV)/tools.ready: pyproject.toml
	@'$(PYTHON)' -c 'import sys; sys.exit("opstage needs Python 3.11 or later; name one with \
		PYTHON=" if sys.version_info < (3, 11) else 0)'
	'$(PYTHON)' -m venv $(VENV)
	@$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb")); \
		print(*project["build-system"]["requires"], "cmake", "ninja", sep="\n")' > $(VENV)/tools.txt
	$(PIP) install -r $(VENV)/tools.txt
	@touch $@

$(VENV)/release.ready: $(VENV)/tools.ready
	$(PIP) install auditwheel build patchelf pytest pytest-timeout pytest-trio
	@touch $@

$(VENV)/%.ready: $(VENV)/tools.ready $(CORE) | $(OVERLAY)
	@echo 'Building opstage and installing its "$*" extra; the first time takes a few minutes.'
	PYTHONPATH= $(PIP) install --no-build-isolation --config-settings=build-dir=$(VENV)/build -e '.[$*]'
	@# Only its model file is used, so the PyTorch that it asks for is left out.
	$(if $(filter test bench,$*),$(PIP) install --no-deps 'silero-vad~=6.3')
	@touch $@

$(OVERLAY): | $(VENV)/tools.ready
	rm -rf $@.part
	$(PIP) install --target $@.part '$(ENGINE)'
	mv $@.part $@
