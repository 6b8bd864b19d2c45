# Each target makes the virtual environment that it needs, under .venv/.
PYTHON ?= python3
VENVS ?= .venv
TESTS ?= tests

.PHONY: demo test test-slow test-oracles test-sanitize test-package lint docs notebooks bench

demo: $(VENVS)/demo/ready
	$(<D)/bin/python examples/digits.py

test: $(VENVS)/test/ready
	$(<D)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow" $(TESTS)

test-slow: $(VENVS)/test/ready
	$(<D)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m slow $(TESTS)

test-oracles: $(VENVS)/oracles/ready
	$(<D)/bin/python -m pytest -q tests/oracles

test-sanitize: $(VENVS)/test/ready
	bash .ci/sanitize $(<D)/bin/python

test-package:
	PYTHON=$(PYTHON) bash .ci/package

lint: $(VENVS)/lint/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/pyright --pythonpath $(<D)/bin/python src tests/typing_sample.py

docs: $(VENVS)/docs/ready
	$(<D)/bin/mkdocs build --strict

notebooks: $(VENVS)/docs/ready
	PATH="$(abspath $(<D))/bin:$$PATH" jupyter execute --timeout 120 $(NOTEBOOK_FLAGS) notebooks/*.ipynb

bench: $(VENVS)/bench/ready
	$(<D)/bin/python -m benchmarks.speed

.PRECIOUS: $(VENVS)/%/ready
$(VENVS)/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
