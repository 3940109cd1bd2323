PYTHON ?= python3
BIN := .venv/bin
# CMAKE_ARGS is split at spaces, so a checkout with one in its path builds all of llama.cpp.
SHORTER_BUILD := $(if $(word 2,$(CURDIR)),,-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/llama-build.cmake)
# The tests of a file share an engine, so a file stays in one process.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: serve test check lint install

serve: .venv/installed
	$(BIN)/callboard serve $(ARGS)

test: .venv/installed-dev
	$(PYTEST) $(ARGS)

check: lint
	$(PYTEST) -m "not slow" $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	@echo "The first install compiles llama.cpp, which takes several minutes."
	CMAKE_ARGS="$$CMAKE_ARGS $(SHORTER_BUILD)" \
		$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@
