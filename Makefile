# Each target sets up what it needs in .venv. ARGS goes to the program that it runs, PIP_ARGS to pip.
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python -m

.PHONY: mnist test test-full lint bench

mnist: $(VENV)/.installed
	$(RUN) veles_lite mnist $(ARGS)

# The second run keeps host and device memory apart, as a graphics card does.
test: $(VENV)/.installed-test
	$(RUN) pytest $(ARGS)
	VELES_LITE_ZERO_COPY=0 $(RUN) pytest -m kernels

test-full: export SWEEP_EXAMPLES = 300
test-full: test

lint: $(VENV)/.installed-test
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

bench: $(VENV)/.installed-bench
	$(RUN) benchmarks $(ARGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(VENV)/bin/pip
	$(RUN) pip install --quiet $(PIP_ARGS) --editable .
	touch $@

$(VENV)/.installed-%: setup.cfg | $(VENV)/bin/pip
	$(RUN) pip install --quiet $(PIP_ARGS) --editable ".[$*]"
	touch $@ $(VENV)/.installed
