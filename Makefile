PYTHON ?= python3
BIN := .venv/bin
RUN := $(BIN)/python -m patchsweep

.PHONY: help setup demo test lint bench

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-14s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: .venv/installed ## Build the environment in .venv

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

.venv/bench-installed: .venv/installed
	$(BIN)/python -m pip install --editable '.[dev,bench]'
	touch $@

demo: setup ## Train three patches and draw the grid of training range by test angle
	$(RUN) -m transform.rotation_max=0,36,72 $(ARGS)

test: setup ## Run the tests
	$(BIN)/python -m pytest

lint: setup ## Run ruff on all code and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench-installed ## Run the benchmarks on the photographs in DATA=folder
	$(if $(DATA),,$(error Give a folder of at least 1,000 photographs, as in: make bench DATA=path/to/images))
	$(BIN)/python -m benchmarks.step
	$(BIN)/python -m benchmarks.success "$(DATA)"
	$(BIN)/python -m benchmarks.versus_art "$(DATA)"
	$(BIN)/python -m benchmarks.memory
