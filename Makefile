PYTHON ?= python3
PROMPT ?= A baker has 12 trays with 8 rolls on each, and sells 57 rolls. How many rolls are left? Work it out step by step.
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: run test lint

run: export FOREDRAFT_PROMPT := $(value PROMPT)
run: .venv/product.stamp
	@printf '> %s\n' "$$FOREDRAFT_PROMPT"
	@$(BIN)/foredraft generate -- "$$FOREDRAFT_PROMPT"

test: .venv/product.stamp .venv/tools.stamp
	$(BIN)/pytest

lint: .venv/product.stamp .venv/tools.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/build.stamp: constraints.txt | $(BIN)/pip
	$(INSTALL) scikit-build-core nanobind ninja cmake
	touch $@

# An editable install: changes to Python take effect at once, and changes to C++ at the next make.
.venv/product.stamp: .venv/build.stamp pyproject.toml CMakeLists.txt $(wildcard csrc/*)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(INSTALL) --no-build-isolation --editable .
	touch $@

# dflash and speculators are the tests' reference drafters. Their pins would replace ours, and their models need none.
.venv/tools.stamp: constraints.txt | $(BIN)/pip
	$(INSTALL) pytest hypothesis ruff mypy types-psutil import-linter scipy pydantic loguru
	$(INSTALL) --no-deps dflash speculators
	touch $@
