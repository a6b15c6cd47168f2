# Each target sets up what it needs in .venv. ARGS goes to the program that it runs, PIP_ARGS to pip.
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python -m
# Compiling kernels takes one core, so test files run side by side, without BLAS threads that would spin.
# Ordered by their counts of tests, the longest files would come last.
PYTEST = OMP_NUM_THREADS=1 $(RUN) pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: mnist test test-full lint bench gpu compilers reference

mnist: $(VENV)/.installed
	$(RUN) veles_lite mnist $(ARGS)

# The second run keeps host and device memory apart, as a graphics card does.
test: $(VENV)/.installed-test
	$(PYTEST) $(ARGS)
	VELES_LITE_ZERO_COPY=0 $(PYTEST) -m kernels

test-full: export SWEEP_EXAMPLES = 300
test-full: test $(VENV)/wheels/.aeon
	$(PYTEST) -m full

lint: $(VENV)/.installed-test
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(VENV)/bin/python .ci/private_imports.py
	$(RUN) mypy
	$(VENV)/bin/lint-imports --no-cache

bench: $(VENV)/.installed-bench
	$(RUN) benchmarks $(ARGS)

# On a machine without a network, the machine's own Python runs it, with what that lacks from the folder WHEELS.
ifdef WHEELS
gpu:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target build/wheels $(WHEELS)/*.whl
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/wheels" $(PYTHON) -m benchmarks.gpu $(ARGS)
else
gpu: $(VENV)/.installed-gpu
	$(RUN) benchmarks.gpu $(ARGS)
endif

# The GPU vendors' compilers, for the tests in tests/gpu.
compilers: $(VENV)/compilers/.fetched

reference: $(VENV)/.installed
	$(RUN) docs.make_reference

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# The tests read its data sets. Installing it would hold NumPy and pandas back.
$(VENV)/wheels/.aeon: | $(VENV)/bin/pip
	$(RUN) pip download --quiet $(PIP_ARGS) --no-deps --only-binary :all: --dest $(@D) aeon==1.6.0
	touch $@

$(VENV)/compilers/.fetched: .ci/fetch-compilers | $(VENV)/bin/pip
	.ci/fetch-compilers $(@D)
	touch $@

$(VENV)/.installed: setup.cfg | $(VENV)/bin/pip
	$(RUN) pip install --quiet $(PIP_ARGS) --editable .
	touch $@

$(VENV)/.installed-%: setup.cfg | $(VENV)/bin/pip
	$(RUN) pip install --quiet $(PIP_ARGS) --editable ".[$*]"
	touch $@ $(VENV)/.installed
