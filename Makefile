PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= $(VENV)-vllm
GPU_VENV ?= $(VENV)-gpu
# For the benchmark of `make test-gpu`.
MODEL ?= Qwen/Qwen2.5-1.5B-Instruct
CONFIG ?= serve_config.yaml
PAGE = endstop/api/playground/static
# Test processes. One more than there are cores on a small machine, since the tests of Ray often wait.
WORKERS ?= 3

# Else torch's threads would spin while they wait for one that has no core, and each process would compile its imports.
FOR_TESTS = env -u PYTHONDONTWRITEBYTECODE OMP_WAIT_POLICY=PASSIVE PYTHONPATH=$(CURDIR)/tests/startup

.PHONY: install serve test test-vllm has-gpu test-gpu lint vendor

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Checks the config, fetches the models, starts a Ray that contacts nothing, and then does `serve run $(CONFIG)`.
serve: install
	$(VENV)/bin/endstop serve --config $(CONFIG)

test: install
	$(FOR_TESTS) $(VENV)/bin/pytest -m 'not vllm' --numprocesses $(WORKERS) $(ARGS)

$(VLLM_VENV)/.installed: $(VENV)/.installed tests/vllm_on_cpu/install.py
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python tests/vllm_on_cpu/install.py $(VENV)/bin/python
	touch $@

# The tests on real vLLM, on the CPU.
test-vllm: $(VLLM_VENV)/.installed
	$(FOR_TESTS) $(VLLM_VENV)/bin/python -m pytest -m 'vllm and not gpu' $(ARGS)

has-gpu:
	@nvidia-smi -L 2>/dev/null | grep -q '^GPU' || { \
		echo 'make test-gpu needs an NVIDIA GPU, and nvidia-smi lists none here. Nothing was installed.' >&2; \
		echo 'make test and make test-vllm run on a CPU.' >&2; exit 1; }

# Not held to constraints.txt, since vLLM pins another torch.
$(GPU_VENV)/.installed: pyproject.toml | has-gpu
	$(PYTHON) -m venv $(GPU_VENV)
	echo '*' > $(GPU_VENV)/.gitignore
	$(GPU_VENV)/bin/pip install --editable '.[dev,vllm]'
	touch $@

# Both engines' tests on a GPU, the guarantee, and the benchmark beside `vllm serve`. It ends with a report.
test-gpu: has-gpu $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m tests.gpu.report --model $(MODEL)

node_modules/.installed: package.json
	npm install --no-package-lock --no-audit --no-fund --no-update-notifier --ignore-scripts --loglevel error
	touch $@

# Copies the page's libraries, in the versions that package.json names, and their licences.
vendor: node_modules/.installed
	cp node_modules/marked/lib/marked.umd.js $(PAGE)/vendor/marked.js
	cp node_modules/dompurify/dist/purify.min.js $(PAGE)/vendor/dompurify.js
	cp node_modules/uplot/dist/uPlot.iife.min.js $(PAGE)/vendor/uplot.js
	cp node_modules/uplot/dist/uPlot.min.css $(PAGE)/vendor/uplot.css
	for name in marked dompurify uplot; do cp node_modules/$$name/LICENSE $(PAGE)/vendor/$$name.LICENSE; done

lint: install node_modules/.installed
	node_modules/.bin/eslint $(PAGE)/*.js
	node_modules/.bin/tsc
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
