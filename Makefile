# Each target makes its own environment in .venv, so a fresh clone needs only Python and make.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-oldest fuzz lint docs bench bench-quick notebooks

demo: .venv/.base
	$(BIN)/python -m loopgrad

# In three parts, because a process keeps the memory of all that XLA has compiled in it.
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
test: .venv/.dev
	$(PYTEST) tests/api tests/engines
	$(PYTEST) tests/conformance tests/runtime
	$(PYTEST) $(addprefix --ignore tests/,api engines conformance runtime)

# The conformance suite, and the values of the rewrites for XLA, on the oldest supported TensorFlow.
test-oldest: .venv-oldest/.ready
	$(OLDEST)/pytest -q -n auto --maxprocesses 4 --dist worksteal -k "not strict" tests/conformance/test_conformance.py \
		tests/lowering/test_lowering.py::test_random_bodies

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

# loopgrad against the plain loop on the headline workloads, in about five minutes. It saves nothing.
bench-quick: .venv/.dev
	$(BIN)/python -m benchmarks.run --workloads energy,xent,lstm,wave --contenders while,loopgrad
	$(BIN)/python -m benchmarks.unchanged

# JAX, Equinox, Optimistix, Deepwave and PyTorch take part once installed: .venv/bin/pip install -e ".[peers]"
bench: .venv/.dev
	$(BIN)/pytest benchmarks/suite.py -v --benchmark-columns=min,median,max
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.everyday
	$(BIN)/python -m benchmarks.unchanged
	$(BIN)/python -m benchmarks.seismic
	$(BIN)/python -m benchmarks.no_checkpoints
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.offload

# Runs the notebooks at full size, and saves their outputs in them.
notebooks: .venv/.dev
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
	$(OLDEST)/pip install --quiet "tensorflow==2.18.*" psutil pytest pytest-xdist
	touch $@
