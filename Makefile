PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# pyproject.toml also admits CPU builds of later releases, which a GPU machine must not get.
TORCH ?= $(if $(shell command -v nvidia-smi),torch==2.11.0)

.PHONY: install serve test thorough lint stubs

serve: $(INSTALLED)
	$(BIN)/baton serve $(ARGS)

install: $(INSTALLED)

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

thorough:
	$(MAKE) test ARGS="--thorough $(ARGS)"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python proto/generate.py --check

stubs: $(INSTALLED)
	$(BIN)/python proto/generate.py

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or later; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt $(TORCH) --editable '.[dev]'
	touch $@
