# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
NATIVE := $(shell find csrc -type f)
FORMATTED := $(NATIVE) $(wildcard tests/cuda/*.cpp tests/cuda/executor/*.cpp tests/cuda/executor/*.h)
SANITIZED_PYTEST := LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 $(BIN)/pytest -q --capture=sys
# Tests start many interpreters, and each would compile zoo anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-models test-training test-full test-slow test-cuda test-gpu test-sanitized test-oldest sweep lint format bench bench-peers bench-models bench-parallel bench-training bench-limits bench-overhead bench-diffusion notebooks

demo: .venv/.zoo
	$(BIN)/zoo generate $(DEMO_MODEL) "Why is the sky blue?" --max-new-tokens 100
	$(BIN)/zoo bench $(DEMO_MODEL)

# Two parts at a time, as most of each is one compiler or one interpreter. Threads that wait must then not spin.
# The longest come first, so that both cores are busy to the end.
QUICK := test-training test-models test-cuda test-sanitized lint
test: .venv/.extra-dev
	OMP_WAIT_POLICY=passive $(MAKE) --no-print-directory -j2 $(QUICK)

TRAINING_TESTS := $(patsubst %,tests/%,checkpoint cli convert deepspeed planning profiling trainer training)
test-training: .venv/.extra-dev
	$(BIN)/pytest -q $(TRAINING_TESTS)

test-models: .venv/.extra-dev
	$(BIN)/pytest -q $(patsubst %,--ignore %,tests/cuda $(TRAINING_TESTS))

test-full: .venv/.extra-dev .venv/.extra-bench .venv/.extra-notebooks .venv-oldest/.zoo
	OMP_WAIT_POLICY=passive $(MAKE) --no-print-directory -j2 ISA_COUNT=4 test-slow $(QUICK) test-oldest

test-slow: .venv/.extra-dev .venv/.extra-bench .venv/.extra-notebooks
	PATH="$(CURDIR)/$(BIN):$$PATH" pytest -q -m slow

lint: .venv/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/.extra-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED)
	$(BIN)/python -m tests.support_table

# The op tests again, on kernels built with AddressSanitizer and UndefinedBehaviorSanitizer.
# `make test` takes the best instruction set that the machine has, and `make test-full` all of them.
ISA_COUNT := 1
ISA_TARGETS = from zoo.ops.cpu.library import usable_isas; print(*["zoo_cpu_" + isa for isa in usable_isas()[:$(ISA_COUNT)]])
test-sanitized: .venv/.extra-dev
	rm -f build/sanitized/*.so
	PATH="$(CURDIR)/$(BIN):$$PATH" cmake -S . -B build/sanitized -G Ninja -DZOO_SANITIZE=ON --log-level=WARNING
	MAKEFLAGS= $(BIN)/cmake --build build/sanitized --target $$($(BIN)/python -c '$(ISA_TARGETS)')
	$(SANITIZED_PYTEST) --kernels build/sanitized tests/ops tests/graph

# Needs no GPU: the CUDA source runs on the executor, and is compiled for real cards with NVRTC.
test-cuda: .venv/.extra-dev
	$(SANITIZED_PYTEST) --sanitize tests/cuda/test_*kernels.py
	$(BIN)/pytest -q tests/cuda --ignore-glob 'tests/cuda/test_*kernels.py'

# Needs a GPU, and installs nothing: it runs this checkout on the torch that $(PYTHON) has.
ON_GPU := $(patsubst %,tests/cuda/test_%.py,kernels training_kernels diffusion_kernels expert_kernels quantized_kernels models quantized_models flash training_libraries training tensor_parallel)
# cuda-bindings asks the driver for functions that it may lack, which would count as errors.
SANITIZER := compute-sanitizer --error-exitcode 1 --report-api-errors no
test-gpu:
	$(PYTHON) -m pytest -q --gpu $(ON_GPU)
	$(PYTHON) -m pytest -q --gpu $(patsubst %,tests/cuda/test_%.py,conformance diffusion encoders t5 offload inference_workflows training_workflows) -m ''
	PYTHONPATH=. $(PYTHON) benchmarks/gpu.py
	PYTHONPATH=. $(PYTHON) benchmarks/gpu_training.py
	PYTHONPATH=. $(PYTHON) benchmarks/gpu_diffusion.py
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) $(PYTHON) -m pytest -q --gpu $(wordlist 1,5,$(ON_GPU)) -k each_form
	$(SANITIZER) --tool racecheck $(PYTHON) -m pytest -q --gpu $(wordlist 1,5,$(ON_GPU)) -k 'each_form or every_filter'

sweep: .venv/.extra-dev
	$(BIN)/python -m tests.sweep

test-oldest: .venv-oldest/.zoo
	$(OLDEST)/pytest -q

bench: .venv/.extra-bench
	$(BIN)/python benchmarks/inference.py

bench-peers: .venv/.extra-bench .venv-openvino/.ready
	$(BIN)/python benchmarks/peers.py $(ARGS)

bench-models: .venv/.extra-bench
	$(BIN)/python benchmarks/decoders.py
	$(BIN)/python benchmarks/encoders.py
	$(BIN)/python benchmarks/t5.py

bench-parallel: .venv/.extra-bench
	$(BIN)/python benchmarks/tensor_parallel.py
	$(BIN)/python benchmarks/loading.py

bench-training: .venv/.extra-bench
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/generation.py

bench-limits: .venv/.zoo
	$(BIN)/python benchmarks/disk_offload.py .
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/plan_time.py

bench-overhead: .venv/.extra-dev
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.overhead --ranks 2 --rounds 60

bench-diffusion: .venv/.extra-diffusers
	$(BIN)/python benchmarks/diffusion.py

notebooks: .venv/.extra-notebooks .venv/.extra-diffusers
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace notebooks/*.ipynb

.venv/.zoo: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

# Installs an extra's packages without building zoo again.
EXTRA = import sys, tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"][sys.argv[1]])
.venv/.extra-%: .venv/.zoo
	DS_BUILD_OPS=0 $(BIN)/pip install -q -c constraints.txt $$($(BIN)/python -c '$(EXTRA)' $*)
	touch $@

.venv-openvino/.ready: benchmarks/requirements-openvino.txt
	test -x .venv-openvino/bin/pip || $(PYTHON) -m venv .venv-openvino
	.venv-openvino/bin/pip install -q -r $<
	.venv-openvino/bin/pip install -q --no-deps optimum-intel==2.2.0
	touch $@

.venv-oldest/.zoo: pyproject.toml constraints-oldest.txt CMakeLists.txt $(NATIVE)
	test -x $(OLDEST)/pip || $(PYTHON) -m venv .venv-oldest
	$(OLDEST)/pip install -q -c constraints-oldest.txt -e '.[dev]'
	touch $@
