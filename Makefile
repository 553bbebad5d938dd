PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test

demo: $(VENV)/installed
	$(VENV)/bin/zsim run scenarios/llama-3-8b-zero.yaml --out out/demo

test: $(VENV)/installed
	$(VENV)/bin/pytest -q -n auto --dist worksteal

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e ".[test]"
	touch $@
