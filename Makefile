# Each target sets up .venv first. Choose another torch with, for example, `make test TORCH=torch==2.14.1`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN = .venv/bin

.PHONY: demo test bench

demo: .venv/.examples
	$(BIN)/torchrun --standalone --nproc-per-node 2 examples/train_gpt.py

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

bench: .venv/.dev
	$(BIN)/python examples/benchmarks/suite.py

.venv/.%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[$*]'
	touch $@
