PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
MATRIX ?= $(foreach python,3.11 3.12 3.13 3.14,$(python):8.0 $(python):9) 3.14t:9
EXAMPLES := $(addprefix examples/,all_gather/test_ccl.py creep cycles program_cache staging)

.PHONY: demo test test-fast test-gpu lint bench dist matrix clean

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
	$(BIN)/clang-format --dry-run --Werror $$(find pytest_hostmem tests -name '*.[ch]')
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: $(VENV)/.test
	$(BIN)/python benchmarks/run.py $(ARGS)

# The wheel is built from the sdist. The sdist's own tests then try it in a new environment.
dist: $(VENV)/.dist
	rm -rf dist build/dist
	$(BIN)/python -m build --outdir build/dist
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/dist/*.whl
	mv build/dist/*.tar.gz dist
	tar -xzf dist/*.tar.gz -C build/dist --strip-components=1
	$(BIN)/python -m venv build/dist/.venv
	build/dist/.venv/bin/pip install -q dist/*.whl numpy
	cd build/dist && env -u PYTHONPATH .venv/bin/pytest -q tests/install/test_installed.py

# Each entry of MATRIX is PYTHON:PYTEST. Without TORCH, the tests that need it skip: make matrix TORCH=
# A free-threaded Python has no tracker, which most tests need, so it runs those of the installation alone.
matrix:
	@failed=; for entry in $(MATRIX); do \
		python=$${entry%:*}; pytest=$${entry#*:}; venv=.venv-$$python-$$pytest; \
		case $$python in \
			*t) set -- -e . numpy; only=tests/install/test_installed.py;; \
			*) set -- -e '.[test]' $(TORCH); only=;; \
		esac; \
		echo "== Python $$python, pytest $$pytest"; \
		{ test -d $$venv || python$$python -m venv $$venv; } \
			&& $$venv/bin/pip install -q --upgrade "$$@" "pytest==$$pytest.*" \
			&& if [ "$$only" ]; then $$venv/bin/pytest -q $$only; else $$venv/bin/pytest -q $(ARGS); fi \
			|| failed="$$failed $$entry"; \
	done; \
	test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

clean:
	rm -rf .venv .venv-* build dist .hostmem

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -q -e . numpy
	touch $@

$(VENV)/.test: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -q $(TORCH) -e '.[test,lint]'
	touch $@ $(VENV)/.demo

$(VENV)/.dist: | $(BIN)/pip
	$(BIN)/pip install -q 'auditwheel>=6.4' build patchelf
	touch $@
