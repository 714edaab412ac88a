# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
NATIVE := $(shell find csrc -type f)

.PHONY: demo test test-full lint format test-sanitized test-oldest bench notebooks

demo: .venv/.zoo
	$(BIN)/zoo generate $(DEMO_MODEL) "Why is the sky blue?" --max-new-tokens 100
	$(BIN)/zoo bench $(DEMO_MODEL)

test: lint test-sanitized
	$(BIN)/pytest -q

test-full: test test-oldest .venv/.extra-bench .venv/.extra-notebooks
	$(BIN)/pytest -q -m slow

lint: .venv/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/.extra-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

# The op tests again, on kernels built with AddressSanitizer and UndefinedBehaviorSanitizer.
test-sanitized: .venv/.extra-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" cmake -S . -B build/sanitized -G Ninja -DZOO_SANITIZE=ON --log-level=WARNING
	$(BIN)/cmake --build build/sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -q --capture=sys --kernels build/sanitized tests/ops tests/graph

test-oldest: .venv-oldest/.zoo
	$(OLDEST)/pytest -q

bench: .venv/.extra-bench
	$(BIN)/python benchmarks/inference.py

notebooks: .venv/.extra-notebooks
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace notebooks/*.ipynb

.venv/.zoo: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

# Installs an extra's packages without building zoo again.
EXTRA = import sys, tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"][sys.argv[1]])
.venv/.extra-%: .venv/.zoo
	$(BIN)/pip install -q -c constraints.txt $$($(BIN)/python -c '$(EXTRA)' $*)
	touch $@

.venv-oldest/.zoo: pyproject.toml constraints-oldest.txt CMakeLists.txt $(NATIVE)
	test -x $(OLDEST)/pip || $(PYTHON) -m venv .venv-oldest
	$(OLDEST)/pip install -q -c constraints-oldest.txt -e '.[dev]'
	touch $@
