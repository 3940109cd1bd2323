PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The tests of a file share an engine, so a file stays in one process.
# A test that passes its deadline ends its process, and a new one would run it again.
# Hundreds of child processes import the package, which without bytecode each would compile.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
	--no-loadscope-reorder --max-worker-restart 0

.PHONY: serve test check lint docs install binding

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
	$(BIN)/mypy install.py contributing/manual.py
	$(BIN)/lint-imports --no-cache

docs: .venv/installed-dev
	$(BIN)/mkdocs build
	@echo "The manual is in build/docs/index.html"

install: .venv/installed-dev

IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null

# An environment whose Python is too old, or gone, is made again. install.py decides whether there is more to do.
binding:
	@$(BIN)/python $(IS_RECENT) || { \
		$(PYTHON) $(IS_RECENT) || { \
			echo "Callboard needs Python 3.11 or later, and $(PYTHON) says: $$($(PYTHON) -V 2>&1)"; \
			echo "Name another one, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; \
			exit 1; \
		} >&2; \
		$(PYTHON) -m venv --clear .venv || { rm -rf .venv; exit 1; }; \
	}
	@test -e $(BIN)/pip3 || $(BIN)/python -m ensurepip >/dev/null
	@$(BIN)/python install.py

.venv/pyvenv.cfg: binding ;

# Type checkers do not run the editable install's import hook, so they get a path too. Its folder holds only a link
# to the package, since the checkout itself would make `engine`, `tests` and the others importable.
.venv/checkout/callboard: .venv/pyvenv.cfg
	@mkdir -p $(@D) && ln -sfn ../../callboard $@
	@echo ../../../checkout > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/callboard.pth"

.venv/installed: pyproject.toml .venv/pyvenv.cfg | .venv/checkout/callboard
	@echo "Installing Callboard and its other dependencies."
	@$(PIP) --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	@echo "Installing the tools for development."
	@$(PIP) --editable ".[dev]"
	@touch $@
