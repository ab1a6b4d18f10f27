PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: install demo test quick lint

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ehrpipe needs Python 3.11 or newer. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/ehrpipe demo

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

quick: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow'

# mypy and import-linter cannot follow flows/ and schemas/ to their names inside ehrpipe,
# so they read the package as it is installed.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint
	mkdir -p build/lint
	cp -R ehrpipe build/lint/
	cp -R flows schemas build/lint/ehrpipe/
	cd build/lint && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache ehrpipe
	cd build/lint && $(abspath $(BIN))/lint-imports ../../pyproject.toml --no-cache
