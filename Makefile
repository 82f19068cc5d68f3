# Each target makes its own environment. `make test PYTHON=python3.12 VENV=.venv312` picks another.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# `install` puts the checkout with some extras in an environment, by pip or by the uv that UV= names.
# An empty CONSTRAINTS= takes the newest releases that pyproject.toml allows.
CONSTRAINTS ?= constraints.txt
COMMA := ,
installer = $(if $(UV),$(UV) pip install --python $(1)/bin/python,$(1)/bin/python -m pip install --disable-pip-version-check)
install = $(call installer,$(1)) --quiet $(addprefix -c ,$(CONSTRAINTS)) -e ".[$(2)]"

# Each worker runs its half of the tests in order, and then takes over some of the other's.
PYTEST := -m pytest -n 2 --dist worksteal

# Compiling for an absent GPU takes JAX 0.12, and so Python 3.12. It has an environment of its own,
# as the other tests must pass without the GPU's compiler.
CUDA_PYTHON ?= $(shell bash -c 'source .ci/pythons; find_python 3.12 || find_python 3.13 || echo python3' 2>/dev/null)
CUDA_VENV ?= .venvcuda
IN_CUDA := .ci/with-libcuda $(CUDA_VENV) $(CUDA_VENV)/bin/python

# KerasHub and Tunix are large and hold Keras back, so they have an environment of their own too.
TRAINERS_VENV ?= .venvtrainers
# What they ask for and the tests never import: TensorFlow, Transformers and the loaders of data sets.
UNUSED := tensorflow-text tensorflow-datasets transformers datasets

DOCS_VENV ?= .venvdocs

.PHONY: demo finetune test test-slow test-cuda test-trainers test-tpu lint docs bench card pins pins-trainers clean

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

# A target brings its compiler. Any but the TPUs v4, v5 and v6 is a GPU.
TARGET := $(patsubst --target=%,%,$(filter --target=%,$(subst --target ,--target=,$(strip $(ARGS)))))
ifneq ($(filter-out v4% v5% v6%,$(TARGET)),)
finetune: $(CUDA_VENV)/.cuda
	$(IN_CUDA) examples/finetune.py $(ARGS)
else
finetune: $(READY)
	$(if $(TARGET),$(call install,$(VENV),tpu))
	$(BIN)/python examples/finetune.py $(ARGS)
endif

test: $(READY)
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(READY)
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

test-cuda: $(CUDA_VENV)/.cuda
	$(IN_CUDA) $(PYTEST) -m cuda --require-cudnn $(ARGS)

# With each file named, a library that is missing is an error. Otherwise its tests are left out.
test-trainers: $(TRAINERS_VENV)/.trainers
	$(TRAINERS_VENV)/bin/python $(PYTEST) tests/trainers/test_keras_hub.py tests/trainers/test_tunix.py $(ARGS)

# Give it an environment of its own with VENV=, so that the other tests run without the compiler.
test-tpu: export TPU_SKIP_MDS_QUERY = 1
test-tpu: $(READY)
	$(call install,$(VENV),tpu)
	$(BIN)/python -c "import libtpu" # Without it the test would only skip.
	$(BIN)/python -m pytest tests/devices/test_targets.py -k "small_step and v5e" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The API reference is read from the source without importing it, so this needs no JAX.
docs: $(DOCS_VENV)/.docs
	$(DOCS_VENV)/bin/zensical $(or $(ARGS),build --clean --strict)

bench: $(READY)
	$(BIN)/python -m benchmarks.budgets $(ARGS)

# EXTRA is the accelerator's part of JAX: cuda, tpu, or nothing if the environment has it already.
EXTRA ?= $(if $(shell command -v nvidia-smi),cuda$(COMMA)kernels,$(if $(wildcard /dev/accel[0-9]* /dev/vfio/[0-9]*),tpu))
card: $(READY)
	$(if $(EXTRA),$(call install,$(VENV),$(EXTRA)))
	$(BIN)/python -m benchmarks.card $(ARGS)

# Needs uv. It takes the newest releases that pyproject.toml allows, so run .ci/run afterwards.
pins:
	head -n 1 constraints.txt > constraints.new
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra dev --extra cuda-deviceless --extra kernels \
		--no-emit-package jaxckpt pyproject.toml >> constraints.new
	mv constraints.new constraints.txt
	$(MAKE) pins-trainers
	head -n 1 .ci/docs.txt > docs.new
	uv pip compile --quiet --python-version 3.11 --no-header --no-annotate --group docs >> docs.new
	mv docs.new .ci/docs.txt

# Lists what the trainers add to the environment of `dev`, in which they may change Keras alone.
pins-trainers:
	grep -v '^keras==' constraints.txt > constraints.new
	head -n 1 .ci/trainers.txt > trainers.new
	printf '%s\n' $(UNUSED) | uv pip compile --quiet --python-version 3.12 --no-header --no-annotate \
		--group trainers --excludes /dev/stdin -c constraints.new > trainers.all
	awk -F== 'NR == FNR { pinned[$$1]; next } !($$1 in pinned)' constraints.new trainers.all >> trainers.new
	mv trainers.new .ci/trainers.txt
	rm constraints.new trainers.all

clean:
	rm -rf $(VENV) $(CUDA_VENV) $(TRAINERS_VENV) $(DOCS_VENV) runs site

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxckpt needs Python 3.11 or newer. Name one with PYTHON=.")'
	$(PYTHON) -m venv $(VENV)
	$(call install,$(VENV),dev)
	touch $@

$(CUDA_VENV)/.cuda: pyproject.toml constraints.txt
	@$(CUDA_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "Fused kernels for an absent GPU need Python 3.12 or newer. Name one with CUDA_PYTHON=.")'
	$(CUDA_PYTHON) -m venv $(CUDA_VENV)
	$(call install,$(CUDA_VENV),dev$(COMMA)cuda-deviceless$(COMMA)kernels)
	touch $@

$(TRAINERS_VENV)/.trainers: pyproject.toml constraints.txt .ci/trainers.txt
	@$(CUDA_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "The pins of the trainers need Python 3.12 or newer. Name one with CUDA_PYTHON=.")'
	$(CUDA_PYTHON) -m venv $(TRAINERS_VENV)
	$(call install,$(TRAINERS_VENV),dev)
	$(call installer,$(TRAINERS_VENV)) --quiet --no-deps -r .ci/trainers.txt
	touch $@

$(DOCS_VENV)/.docs: .ci/docs.txt
	$(PYTHON) -m venv $(DOCS_VENV)
	$(call installer,$(DOCS_VENV)) --quiet -r .ci/docs.txt
	touch $@
