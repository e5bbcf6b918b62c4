PYTHON ?= python3
BIN := .venv/bin
GPU_TEST_WORKERS ?= 8
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile
KERNEL := {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}

.PHONY: setup run demo notebook test slow faults installs lint bench gpu

setup: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	test -e $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/python -c 'import sys; sys.exit(None if sys.version_info >= (3, 14) else \
		"mapsim needs Python 3.14 or newer. Delete .venv, and name one: make PYTHON=python3.14")'
	$(BIN)/python -m pip install --quiet -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

run: setup
	$(BIN)/python run.py dose=lowdose stage=battery

# docs/tutorial.md is the source of both.
demo: setup
	$(BIN)/jupytext --quiet --to py:percent --output outputs/tutorial.py docs/tutorial.md
	$(BIN)/python outputs/tutorial.py

notebook: setup
	$(BIN)/jupytext --quiet --to ipynb --update --update-metadata '$(KERNEL)' docs/tutorial.md

test: lint
	$(PYTEST)

slow: setup
	$(PYTEST) -m slow --ignore tests/faults --ignore tests/installs

faults: setup
	$(PYTEST) --dist worksteal -m "" tests/faults

installs: setup
	$(BIN)/python -m pytest -m "" tests/installs

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

bench: setup
	$(BIN)/python -m pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks

# The tables for docs/performance.md are also written to outputs/gpu.md.
gpu: SHELL := bash -o pipefail
gpu: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(GPU_TEST_WORKERS) --gpu tests/lm tests/leakage/pipeline \
		tests/contextuality/anaphora tests/finetune/test_gpu.py
	$(BIN)/python -m benchmarks --gpu | tee outputs/gpu.md
