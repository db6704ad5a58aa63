# Each target makes its own environment in .venv, so a fresh clone needs only Python and make.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-oldest test-all fuzz lint docs bench bench-quick bench-libraries bench-gpu-plan notebooks

demo: .venv/.base
	$(BIN)/python -m loopgrad

PYTEST := pytest -q -n auto --maxprocesses 4 --dist worksteal
# Optimizing the machine code for tiny tensors adds a fifth to the time. tests/lowering needs it all the same,
# because it compares the code that users get with TensorFlow's kernels.
UNOPTIMIZED := XLA_FLAGS=--xla_backend_optimization_level=0
REWRITES := tests/lowering/test_arithmetic.py tests/lowering/test_lowering.py::test_random_bodies

# Every test that is not marked slow, within ten minutes on two cores.
test: .venv/.dev
	$(BIN)/$(PYTEST) -m "not slow" tests/lowering
	$(UNOPTIMIZED) $(BIN)/$(PYTEST) -m "not slow" --ignore tests/lowering

# The quick conformance tests, and the values of the rewrites for XLA, on the oldest supported TensorFlow.
test-oldest: .venv-oldest/.ready
	$(OLDEST)/$(PYTEST) -m "not slow" $(REWRITES)
	$(UNOPTIMIZED) $(OLDEST)/$(PYTEST) -m "not slow" tests/conformance/test_conformance.py

# Every test. It runs in parts, because a process keeps the memory of all that XLA has compiled in it.
PARTS := $(addprefix test-all-,lowering api engines splitting recomputing conformance others oldest)
.PHONY: $(PARTS)
test-all: $(PARTS)
test-all-lowering: .venv/.dev
	$(BIN)/$(PYTEST) tests/lowering
test-all-api test-all-engines test-all-splitting test-all-recomputing test-all-conformance: test-all-%: .venv/.dev
	$(UNOPTIMIZED) $(BIN)/$(PYTEST) tests/$*
test-all-others: .venv/.dev
	$(UNOPTIMIZED) $(BIN)/$(PYTEST) $(addprefix --ignore tests/,lowering api engines splitting recomputing conformance)
# The stock layers of Keras 3.12 have no sliding_window, and fail in a stateless call with float64 dropout.
NOT_IN_OLD_KERAS := not (window-own or test_stateless_calls)
test-all-oldest: .venv-oldest/.ready
	$(OLDEST)/$(PYTEST) $(REWRITES)
	$(UNOPTIMIZED) $(OLDEST)/$(PYTEST) -k "covering or not strict" tests/conformance/test_conformance.py
	$(UNOPTIMIZED) $(OLDEST)/$(PYTEST) -m "not slow" -k "$(NOT_IN_OLD_KERAS)" $(addprefix tests/ready_made/test_keras,.py _attention.py _eager.py)

# Random programs against unrolled loops, on all cores: make fuzz FIRST=5000 COUNT=100 PROCESSES=1
FIRST ?= 0
COUNT ?= 2000
fuzz: .venv/.dev
	PYTHONPATH=.:tests $(BIN)/python -m fuzz --first $(FIRST) --count $(COUNT) $(PROCESSES:%=--processes %)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Builds the manual into site/.
docs: .venv/.dev
	$(BIN)/mkdocs build --strict

# loopgrad against plain TensorFlow on some workloads, in about five minutes. It saves nothing.
bench-quick: .venv/.dev
	$(BIN)/python -m benchmarks.run --workloads energy,xent,lstm,wave --contenders while,loopgrad
	$(BIN)/python -m benchmarks.unchanged

# Each target that follows saves its figures in benchmarks/results, and writes the tables of the docs again.
# JAX, Equinox, Optimistix, Deepwave and PyTorch take part once installed: .venv/bin/pip install -e ".[peers]"
BENCHMARKS := dense deep fit unchanged everyday no_checkpoints attention training lengths budgets offload calls \
	tracing profile_accuracy
# With these settings the process holds little but the tensors, which are what a limit bounds.
LEAN_ALLOCATOR := TF_ENABLE_ONEDNN_OPTS=0 MALLOC_MMAP_THRESHOLD_=32768 MALLOC_ARENA_MAX=1
bench: .venv/.dev
	$(BIN)/pytest benchmarks/suite.py -v --benchmark-columns=min,median,max
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name --save || exit; done
	$(LEAN_ALLOCATOR) $(BIN)/python -m benchmarks.deep_limits --save
	$(BIN)/python -m benchmarks.report

# What XLA would allocate on an H100. It needs Linux and 1.4 GB of disk, and no GPU.
bench-gpu-plan: .venv/.dev .venv-gpu-plan/.ready
	$(BIN)/python -m benchmarks.gpu_plan --save --python .venv-gpu-plan/bin/python
	$(BIN)/python -m benchmarks.report

# The pins of these libraries would downgrade NumPy, so they come without their dependencies, which are named here.
LIBRARIES := "sionna==1.2.*" gpflow tensorcircuit-ng tf-quant-finance attrs check-shapes deprecated dropstackframe \
	graphviz importlib-resources lark mpmath multipledispatch networkx sympy tabulate tensornetwork-ng
bench-libraries: .venv/.dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/libraries $(LIBRARIES)
	PYTHONPATH=.venv/libraries $(BIN)/python -m benchmarks.libraries --save
	$(BIN)/python -m benchmarks.report

# Runs the notebooks at full size, and saves their outputs in them.
notebooks: .venv/.dev
	$(BIN)/pip install --quiet -e ".[models]"
	$(BIN)/jupyter-execute --inplace notebooks/*.ipynb

.venv/.base: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@

.venv-oldest/.ready: setup.cfg
	$(PYTHON) -m venv .venv-oldest
	$(OLDEST)/pip install --quiet "tensorflow==2.18.*" "keras==3.12.*" psutil pytest pytest-xdist
	touch $@

# benchmarks/gpu_compiler.py uses private names of this release.
.venv-gpu-plan/.ready:
	$(PYTHON) -m venv .venv-gpu-plan
	.venv-gpu-plan/bin/pip install --quiet $(addsuffix ==0.10.2,jax jaxlib jax-cuda13-plugin jax-cuda13-pjrt) nvidia-cuda-nvcc
	touch $@
