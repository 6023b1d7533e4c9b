PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The oldest torch that pyproject.toml allows, so that the minimum is what gets tested.
TORCH ?= torch==2.13.0
# What that torch's own CUDA build installs.
TRITON ?= triton==3.7.1
ARGS ?= bert-base

.PHONY: demo test test-slow lint bench

demo: $(VENV)/installed
	$(BIN)/python examples/sentence_similarity.py

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-slow: $(VENV)/installed
	$(BIN)/pytest -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' '$(TRITON); sys_platform == "linux"' --editable '.[test]'
	touch $@
