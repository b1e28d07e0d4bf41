PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install quickstart test lint vllm-cpu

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

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds vLLM for an x86-64 machine with no GPU, so that its tests run.
vllm-cpu: install
	.ci/vllm-cpu.sh $(VENV)
