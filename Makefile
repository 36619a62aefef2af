# Each target sets up .venv first. TORCH picks the build, as in `make test TORCH=torch==2.13.0`.
PYTHON ?= python3
TORCH ?= torch>=2.11,<2.15
BIN := .venv/bin
# Their own requirements pin a whole training stack, and only their kernels are called.
BARE_PEERS := verl==0.9.1 cut-cross-entropy==25.1.1

.PHONY: demo test lint bench bench-training figures

demo: .venv/demo.ready
	$(BIN)/python docs/examples/demo.py

test: .venv/dev.ready
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup -p no:benchmark $(ARGS)

lint: .venv/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.ready
	$(BIN)/pytest bench/test_steps.py --benchmark-quiet --benchmark-disable-gc $(ARGS)

bench-training: .venv/dev.ready
	$(BIN)/pytest bench/test_models.py bench/test_learning.py --results .benchmarks/training.json $(ARGS)

figures: .venv/dev.ready
	$(BIN)/python -m bench.figures $(ARGS)

.venv/torch.ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)'
	touch $@

.venv/demo.ready: .venv/torch.ready pyproject.toml
	$(BIN)/pip install -e '.[demo]'
	touch $@

.venv/dev.ready: .venv/torch.ready pyproject.toml
	$(BIN)/pip install -e '.[dev]'
	$(BIN)/pip install --no-deps $(BARE_PEERS)
	touch $@
