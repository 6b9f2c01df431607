PYTHON ?= python3
VENV ?= .venv
LOWEST ?= .venv-lowest
BIN = $(VENV)/bin
# Each worker starts with a run of neighbouring tests, so that few shared fits are made twice.
PARALLEL = -n 2 --dist worksteal

.PHONY: demo test suite test-slow test-lowest test-slurm lint bench

demo: $(VENV)/.demo
	$(BIN)/kfc-dask demo --overwrite

test: lint suite

suite: $(VENV)/.test
	$(BIN)/pytest -q $(PARALLEL) -m 'not slow'

test-slow: $(VENV)/.test
	$(BIN)/pytest -q $(PARALLEL) -m slow

# The quick tests with every lower bound of pyproject.toml as the exact version.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -q $(PARALLEL) -m 'not slow'

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	sed -nE '/^dependencies/,/^test /s/.*"([a-z0-9-]+)(\[.*\])?>=([0-9.]+)".*/\1==\3/p' $< >$(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/pins.txt --editable ".[test]"
	touch $@

test-slurm: $(VENV)/.test
	KFC_DASK_TEST_SLURM=1 $(BIN)/pytest -q tests/cluster/test_batch_queues.py::test_slurm

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.test $(VENV)/.peers: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
