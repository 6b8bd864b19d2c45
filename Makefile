# Each target but bench-gpu makes the virtual environment that it needs, under .venv/.
PYTHON ?= python3
VENVS ?= .venv
TESTS ?= tests

.PHONY: demo test test-slow test-oracles test-bench-gpu test-sanitize test-package lint docs notebooks bench bench-gpu

demo: $(VENVS)/demo/ready
	$(<D)/bin/python examples/digits.py

test: $(VENVS)/test/ready
	$(<D)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow" $(TESTS)

test-slow: $(VENVS)/test/ready
	$(<D)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m slow $(TESTS)

test-oracles: $(VENVS)/oracles/ready
	$(<D)/bin/python -m pytest -q tests/oracles

# The oracles' environment has PyTorch, so that its rows run too.
test-bench-gpu: $(VENVS)/oracles/ready
	$(MAKE) bench-gpu SMALL=1 PYTHON=$(<D)/bin/python

test-sanitize: $(VENVS)/test/ready
	bash .ci/sanitize $(<D)/bin/python

test-package:
	PYTHON=$(PYTHON) bash .ci/package

lint: $(VENVS)/lint/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/pyright --pythonpath $(<D)/bin/python src tests/typing_sample.py

docs: $(VENVS)/docs/ready
	PATH="$(abspath $(<D))/bin:$$PATH" mkdocs build --strict

notebooks: $(VENVS)/docs/ready
	PATH="$(abspath $(<D))/bin:$$PATH" jupyter execute --timeout 120 $(NOTEBOOK_FLAGS) notebooks/*.ipynb

bench: $(VENVS)/bench/ready
	$(<D)/bin/python -m benchmarks.speed

# It installs nothing, so PYTHON must have JAX for CUDA, Equinox and optax. SMALL=1 runs on a CPU,
# by default in the tests' environment if that exists.
ifeq ($(origin PYTHON)$(SMALL),file1)
bench-gpu: PYTHON = $(firstword $(wildcard $(VENVS)/test/bin/python) python3)
endif
bench-gpu:
	PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(PYTHON) -m benchmarks.gpu $(if $(filter 1,$(SMALL)),--small) $(BENCH_FLAGS)

.PRECIOUS: $(VENVS)/%/ready
$(VENVS)/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
