PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install quickstart test test-quick families lint vllm-cpu agents openenv verifiers gpu gpu-wheels

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# ARGS takes settings: make quickstart ARGS='seed=1 output=runs/second'
quickstart: install
	$(BIN)/areal-bus train quickstart $(ARGS)

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup $(ARGS)

test-quick:
	$(MAKE) test ARGS='-m "not slow" $(ARGS)'

# Tests every family of models, and writes the results into docs/models.md. ARGS='-k gemma' takes some.
families: install
	$(BIN)/python -m tools.families_table $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds vLLM for an x86-64 machine with no GPU, so that its tests run.
vllm-cpu: install
	.ci/vllm-cpu.sh $(VENV)

# These need other versions of some packages than we do, so each gets a virtual environment inside ours.
agents openenv verifiers: %: $(VENV)/%/installed

$(VENV)/agents/installed: examples/agents/requirements.txt | install
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python --requirement $<
	touch $@

$(VENV)/openenv/installed $(VENV)/verifiers/installed: $(VENV)/%/installed: constraints.txt | install
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python $$(grep '^$*==' $<)
	touch $@

# docs/gpu-check.md explains PIECES, SHAPE, RESULTS, PEAK, LIMIT and WHEELS.
GPU_SITE := $(CURDIR)/build/gpu/site
GPU_OPTIONS = $(PEAK) $(if $(PIECES),--pieces $(PIECES)) $(if $(SHAPE),--shape $(SHAPE)) \
	$(if $(RESULTS),--results '$(RESULTS)') $(if $(LIMIT),--limit $(LIMIT))

ifdef WHEELS
gpu:
	$(PYTHON) -m tools.bench.gpu.wheels '$(WHEELS)' '$(GPU_SITE)'
	PYTHONPATH='$(GPU_SITE)'$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m tools.bench.gpu $(GPU_OPTIONS)
else
gpu: install
	$(BIN)/python -m tools.bench.gpu $(GPU_OPTIONS)
endif

# What `make gpu` needs beyond torch, transformers and their own requirements.
WHEELS_PYTHON ?= 3.12
WHEELS_ARCH ?= x86_64
DOWNLOAD = $(PYTHON) -m pip download --quiet --dest '$(or $(WHEELS),build/wheels)' --constraint constraints.txt \
	--only-binary=:all: --implementation cp --python-version $(WHEELS_PYTHON) \
	$(foreach tag,_2_28 _2_26 _2_17 2014,--platform manylinux$(tag)_$(WHEELS_ARCH))
# accelerate comes alone, or it would bring torch.
gpu-wheels:
	$(DOWNLOAD) aiohttp chardet math-verify msgpack pillow psutil pydantic pyzmq sortedcontainers structlog \
		uvloop xxhash zstandard pytest pytest-asyncio pytest-timeout pytest-xdist
	$(DOWNLOAD) --no-deps accelerate
