PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint proofs docs

demo: $(VENV)/installed
	$(VENV)/bin/safeagent demo

test: $(VENV)/installed-dev
	$(VENV)/bin/pytest -q -n 2

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

proofs: $(VENV)/installed
	for file in proofs/*.toml proofs/*.py; do $(VENV)/bin/safeagent verify $$file --out $${file%.*}.cert || exit; done

docs: $(VENV)/installed
	$(VENV)/bin/pip install -q -e '.[docs]'
	$(VENV)/bin/mkdocs build
	@echo "Open site/index.html"

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e '.[dev]'
	touch $@ $(VENV)/installed
