PYTHON ?= python3
VENV ?= .venv
CONFIG ?= serve_config.yaml

.PHONY: install serve test lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Checks the config, fetches the models, starts a Ray that contacts nothing, and then does `serve run $(CONFIG)`.
serve: install
	$(VENV)/bin/endstop serve --config $(CONFIG)

test: install
	$(VENV)/bin/pytest $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
