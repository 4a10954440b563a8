PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= $(VENV)-vllm
CONFIG ?= serve_config.yaml

.PHONY: install serve test test-vllm lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Checks the config, fetches the models, starts a Ray that contacts nothing, and then does `serve run $(CONFIG)`.
serve: install
	$(VENV)/bin/endstop serve --config $(CONFIG)

test: install
	$(VENV)/bin/pytest -m 'not vllm' $(ARGS)

$(VLLM_VENV)/.installed: $(VENV)/.installed tests/vllm_on_cpu/install.py
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python tests/vllm_on_cpu/install.py $(VENV)/bin/python
	touch $@

# The tests on real vLLM, on the CPU. vLLM starts many processes, and each would be slow to compile its imports afresh.
test-vllm: $(VLLM_VENV)/.installed
	env -u PYTHONDONTWRITEBYTECODE $(VLLM_VENV)/bin/python -m pytest -m vllm $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
