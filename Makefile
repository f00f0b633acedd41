# Each target installs what it needs into .venv first. ARGS goes to the command, as in
#   make bench ARGS="--workloads minilm bert --warm"

PYTHON ?= python3
BIN := .venv/bin
TOSA := .venv/tosa

export STRIDEWISE_PROGRESS := 0
export PATH := $(PATH):$(CURDIR)/$(TOSA)/bin

BENCHMARKS := $(addprefix bench-,ablation dynamic fp8-gemm fp8-training gpu gpu-generation \
	hugging-face memory mlir ops overheads scaling serving startup training tuning watch webgpu)
BENCHMARKS_WITH_PEERS := $(addprefix bench-,embedding flows generation precision recurrent \
	saved-generation transcription)

.PHONY: demo test docs conformance families fuzz gpu-sweep gpu-traffic narrowing selftest tosa vendors
.PHONY: suite test-all lint bench $(BENCHMARKS) $(BENCHMARKS_WITH_PEERS)

demo: .venv/dev.installed
	$(BIN)/stridewise demo $(ARGS)

test: lint suite

suite: .venv/dev.installed $(TOSA)/installed
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

test-all: lint $(TOSA)/installed
	$(BIN)/pytest -n 2 $(ARGS)

docs: .venv/dev.installed $(TOSA)/installed
	RUN_DOWNLOADS=1 $(BIN)/pytest tests/test_docs.py $(ARGS)

conformance families fuzz: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m $@ $(ARGS)

gpu-sweep gpu-traffic: gpu-%: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m simulation.$* $(ARGS)

narrowing: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m narrow $(ARGS)

selftest: .venv/dev.installed
	$(BIN)/pytest tests/vendors/selftests.py $(ARGS)

tosa: .venv/dev.installed $(TOSA)/installed
	PYTHONPATH=tests $(BIN)/python -m tosa $(ARGS)

vendors: .venv/dev.installed
	$(BIN)/pytest -s tests/vendors/sweep.py $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

$(BENCHMARKS): .venv/dev.installed
$(BENCHMARKS_WITH_PEERS): .venv/bench.installed
$(BENCHMARKS) $(BENCHMARKS_WITH_PEERS): bench-%:
	$(BIN)/python -m benchmarks.$(subst fp8,float8,$(subst -,_,$*)) $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%.installed: requirements-%.txt requirements-dev.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement $< --editable .
	touch $@

# Arm's reference model pins an old NumPy, so it gets an environment of its own.
$(TOSA)/installed: requirements-tosa.txt | $(BIN)/pip
	$(PYTHON) -m venv $(TOSA)
	$(TOSA)/bin/pip install --quiet --requirement $<
	touch $@
