PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
WORKERS ?= auto
# The tests of a file share builds and runs, so a file stays with one worker.
SIDE_BY_SIDE = -n $(WORKERS) --maxprocesses 8 --dist loadfile
EXAMPLES := $(addprefix examples/,all_gather/test_ccl.py creep cycles program_cache staging training)
MATRIX ?= $(foreach python,3.11 3.12 3.13 3.14,$(python):8.0 $(python):9) 3.15:9 3.14t:9
NATIVE := $(shell find pytest_hostmem/_native -name '*.[ch]')
EXT_SUFFIX = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')

.PHONY: demo test test-fast test-gpu test-aarch64 lint bench corpus corpus-real dist matrix clean

demo: $(VENV)/.demo
	@# The examples fail on purpose, so exit code 1 is the expected one.
	$(BIN)/pytest -q -p no:randomly --hostmem-html=build/demo.html $(EXAMPLES); test $$? -eq 1
	@echo; echo "The same tests with their fixes:"
	FIX=1 $(BIN)/pytest -q -p no:randomly --hostmem $(EXAMPLES)
	@echo; echo "Open build/demo.html for the report of the first run."

# Exit code 5 says that ARGS left no test for one of the two runs.
test: $(VENV)/.core
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "not alone" $(ARGS); together=$$?; \
	$(BIN)/pytest -m alone $(ARGS); \
	case $$together$$? in 00 | 05 | 50) ;; *) exit 1 ;; esac

# Without the tests that start a process, which take nearly all the time.
test-fast: $(VENV)/.core
	$(BIN)/pytest -q $(SIDE_BY_SIDE) -m "not slow" $(ARGS)

test-gpu: $(VENV)/.core
	$(BIN)/pytest tests/gpu -rs $(ARGS)

test-aarch64: build/aarch64/packages | $(VENV)/.test
	HOSTMEM_AARCH64=build/aarch64 $(BIN)/pytest -q tests/install/test_aarch64.py

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find pytest_hostmem tests -name '*.[ch]')
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: $(VENV)/.core
	$(BIN)/python benchmarks/run.py $(ARGS)

corpus: $(VENV)/.core
	$(BIN)/python benchmarks/corpus/score.py $(ARGS)

# It also installs the releases that have real faults, into build/corpus.
corpus-real: $(VENV)/.core
	$(BIN)/python benchmarks/corpus/score.py --real $(ARGS)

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

# The old extension goes first: the build survives a compiler's error, and the tests would then run the old code.
$(VENV)/.core: $(NATIVE) setup.py | $(VENV)/.test
	rm -rf build/core pytest_hostmem/_native/_core$(EXT_SUFFIX)
	$(BIN)/python setup.py -q build_ext --inplace --build-lib build/core
	$(BIN)/python -c 'import pytest_hostmem._native._core' && touch $@ || echo "The C extension was not built."

build/aarch64/packages: | $(BIN)/pip
	micromamba create -q -y -p $(abspath build/aarch64) --platform linux-aarch64 -c conda-forge python=3.13
	$(BIN)/pip install -q --target $@ --platform manylinux_2_28_aarch64 --python-version 3.13 --only-binary :all: \
		numpy psutil pytest

$(VENV)/.dist: | $(BIN)/pip
	$(BIN)/pip install -q 'auditwheel>=6.4' build patchelf
	touch $@
