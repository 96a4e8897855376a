PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
MATRIX ?= 3.11:8.0 3.11:9 3.12:8 3.12:9 3.13:8 3.13:9
EXAMPLES := $(addprefix examples/,all_gather/test_ccl.py creep cycles program_cache staging)

.PHONY: demo test test-fast test-gpu lint bench matrix clean

demo: $(VENV)/.demo
	@# The examples fail on purpose, so exit code 1 is the expected one.
	$(BIN)/pytest -q -p no:randomly --hostmem-html=build/demo.html $(EXAMPLES); test $$? -eq 1
	@echo; echo "The same tests with their fixes:"
	FIX=1 $(BIN)/pytest -q -p no:randomly --hostmem $(EXAMPLES)
	@echo; echo "Open build/demo.html for the report of the first run."

test: $(VENV)/.test
	$(BIN)/pytest $(ARGS)

# Without the tests that start a process, which take nearly all the time.
test-fast: $(VENV)/.test
	$(BIN)/pytest -q -m "not slow" $(ARGS)

test-gpu: $(VENV)/.test
	$(BIN)/pytest tests/gpu -rs $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: $(VENV)/.test
	$(BIN)/python benchmarks/run.py $(ARGS)

# Each entry of MATRIX is PYTHON:PYTEST. Without TORCH, the tests that need it skip: make matrix TORCH=
matrix:
	@set -e; for entry in $(MATRIX); do \
		python=$${entry%:*}; pytest=$${entry#*:}; venv=.venv-$$python-$$pytest; \
		echo "== Python $$python, pytest $$pytest"; \
		test -d $$venv || python$$python -m venv $$venv; \
		$$venv/bin/pip install -q $(TORCH) -e '.[test]' "pytest==$$pytest.*"; \
		$$venv/bin/pytest -q $(ARGS); \
	done

clean:
	rm -rf .venv .venv-* build .hostmem

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e . numpy
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q $(TORCH) -e '.[test,lint]'
	touch $@ $(VENV)/.demo
