# Each target sets up its environment first. TORCH picks the build, as in `make test TORCH=torch==2.13.0`.
PYTHON ?= python3
TORCH ?= torch
# The main environment, and the folder of those that test-setups, test-oldest and test-newest make.
VENV ?= .venv
VENVS ?= .cache/venvs
BIN := $(VENV)/bin
# Their own requirements pin a whole training stack, and only their kernels are called.
BARE_PEERS := verl==0.9.1 cut-cross-entropy==25.1.1
# The lower bounds of pyproject.toml, and those of TRL for datasets and pyarrow, whose newer releases need NumPy 2.
OLDEST := numpy==1.26.0 einops==0.7.0 transformers==5.0.0 trl==1.17.1 peft==0.18.0 datasets==4.7.0 pyarrow==21.0.0

.PHONY: demo test test-oldest test-newest test-setups lint bench bench-training bench-sampled bench-recipe \
	bench-megatron bench-verl bench-mismatch figures

demo: $(VENV)/demo.ready
	$(BIN)/python docs/examples/demo.py

test: $(VENV)/dev.ready
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup $(ARGS)

test-oldest:
	$(MAKE) test VENV=$(VENVS)/oldest TORCH=torch==2.10.0 PINS='$(OLDEST)'

# The newest releases on the day that its environment is made; delete that folder to move on.
test-newest:
	$(MAKE) test VENV=$(VENVS)/newest TORCH=torch

# Real trainers on CPU ranks, which take minutes. verl is installed with its own requirements here.
test-setups: $(VENVS)/setups/setups.ready
	$(VENVS)/setups/bin/pytest $(or $(ARGS),tests/setups)

lint: $(VENV)/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/dev.ready
	$(BIN)/pytest bench/test_steps.py $(ARGS)

bench-training: $(VENV)/dev.ready
	$(BIN)/pytest bench/test_models.py bench/test_lazy_logits.py bench/test_learning.py \
		--results .benchmarks/training.json $(ARGS)

bench-sampled: $(VENV)/dev.ready
	$(BIN)/pytest bench/test_sampled_training.py -s --results .benchmarks/sampled.json $(ARGS)

bench-recipe: $(VENV)/dev.ready
	$(BIN)/pytest bench/test_recipe.py -s --results .benchmarks/recipe.json $(ARGS)

bench-megatron: $(VENVS)/setups/setups.ready
	$(VENVS)/setups/bin/pytest bench/test_megatron.py --results .benchmarks/megatron.json $(ARGS)

bench-verl: $(VENVS)/setups/setups.ready
	$(VENVS)/setups/bin/pytest bench/test_verl.py --results .benchmarks/verl.json $(ARGS)

bench-mismatch: $(VENV)/dev.ready
	$(BIN)/pytest bench/test_mismatch.py -s $(ARGS)

figures: $(VENV)/dev.ready
	$(BIN)/python -m bench.figures $(ARGS)

$(VENV)/torch.ready $(VENVS)/setups/torch.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install '$(TORCH)'
	touch $@

# TORCH is named again below, or pip may replace that build to satisfy another package.
$(VENV)/demo.ready: $(VENV)/torch.ready pyproject.toml
	$(BIN)/pip install -e '.[demo]' '$(TORCH)'
	touch $@

$(VENV)/dev.ready: $(VENV)/torch.ready pyproject.toml
	$(BIN)/pip install -e '.[dev]' '$(TORCH)' $(PINS)
	$(BIN)/pip install --no-deps $(BARE_PEERS)
	touch $@

# megatron-core asks for Python 3.12. On 3.11 it gets that wheel, and the `typing.override` that it imports.
$(VENVS)/setups/setups.ready: $(VENVS)/setups/torch.ready pyproject.toml
	$(@D)/bin/pip install -e '.[setups]' '$(TORCH)'
	site=$(@D)/lib/python3.11/site-packages; if [ -d $$site ]; then \
		$(@D)/bin/pip install --no-deps --upgrade --python-version 3.12 --ignore-requires-python --target $$site \
			'megatron-core>=0.21' && \
		echo 'import typing, typing_extensions; typing.override = typing_extensions.override' > $$site/typing_override.pth; \
	fi
	touch $@
