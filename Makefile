# Each target sets up its environment first. TORCH picks the build, as in `make test TORCH=torch==2.13.0`.
PYTHON ?= python3
TORCH ?= torch
# The main environment, and the folder of those that test-setups, test-oldest and test-newest make.
VENV ?= .venv
VENVS ?= .cache/venvs
BIN := $(VENV)/bin
# pip is told to compile nothing, which takes two thirds off an install. Python must then keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE
# Their own requirements pin a whole training stack, and only their kernels are called.
BARE_PEERS := verl==0.9.1 cut-cross-entropy==25.1.1
# The lower bounds of pyproject.toml, and those of TRL for datasets and pyarrow, whose newer releases need NumPy 2.
OLDEST := numpy==1.26.0 einops==0.7.0 transformers==5.0.0 trl==1.17.1 peft==0.18.0 datasets==4.7.0 pyarrow==21.0.0
# Each of these trainers pins its own stack, and so has its own environment.
TRAINER_TESTS := test-swift test-llamafactory test-axolotl test-torchtitan

.PHONY: demo test test-oldest test-newest test-setups $(TRAINER_TESTS) lint bench bench-training bench-sampled \
	bench-recipe bench-megatron bench-verl bench-mismatch figures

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
test-setups: $(VENVS)/setups/setups.ready $(if $(ARGS),,$(TRAINER_TESTS))
	$(VENVS)/setups/bin/pytest $(or $(ARGS),tests/setups --ignore tests/setups/trainers)

$(TRAINER_TESTS): test-%: $(VENVS)/%/trainer.ready
	$(VENVS)/$*/bin/pytest tests/setups/trainers/test_$*.py $(ARGS)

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

$(VENV)/torch.ready $(foreach name,setups swift llamafactory axolotl,$(VENVS)/$(name)/torch.ready):
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile '$(TORCH)'
	touch $@

# TORCH is named again below, or pip may replace that build to satisfy another package.
$(VENV)/demo.ready: $(VENV)/torch.ready pyproject.toml
	$(BIN)/pip install --no-compile -e '.[demo]' '$(TORCH)'
	touch $@

$(VENV)/dev.ready: $(VENV)/torch.ready pyproject.toml
	$(BIN)/pip install --no-compile -e '.[dev]' '$(TORCH)' $(PINS)
	$(BIN)/pip install --no-compile --no-deps $(BARE_PEERS)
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

$(VENVS)/swift/trainer.ready: $(VENVS)/swift/torch.ready
	$(@D)/bin/pip install ms-swift==4.6.0 pytest '$(TORCH)'
	touch $@

# The next three get only what training on text imports, within their own bounds.
# LLaMA-Factory imports torchaudio, whose wheel loads only beside a CUDA build of torch, so an empty module stands in.
$(VENVS)/llamafactory/trainer.ready: $(VENVS)/llamafactory/torch.ready
	$(@D)/bin/pip install 'transformers<=5.6.0' 'trl<=0.24.0' 'peft<=0.18.1' 'accelerate<=1.11.0' 'datasets<=4.0.0' \
		einops omegaconf pillow pydantic scipy pytest '$(TORCH)'
	$(@D)/bin/pip install --no-deps llamafactory==0.9.5
	touch $$(echo $(@D)/lib/python*/site-packages)/torchaudio.py $@

# axolotl asks for Python 3.12, and runs on 3.11 too.
$(VENVS)/axolotl/trainer.ready: $(VENVS)/axolotl/torch.ready
	$(@D)/bin/pip install transformers==5.20.1 trl==1.14.1 peft==0.21.2 accelerate==1.15.0 datasets==5.0.1 \
		bitsandbytes==0.50.2 torchao==0.18.0 mistral-common==1.12.0 evaluate==0.4.1 posthog==6.7.11 addict art click \
		colorama einops fastcore fire numba nvidia-ml-py pillow pydantic python-dotenv scipy triton wandb pytest \
		'torch>=2.13,<2.15' '$(TORCH)'
	$(@D)/bin/pip install --no-deps --ignore-requires-python axolotl==0.21.0 axolotl-contribs-lgpl==0.0.7 \
		axolotl-contribs-mit==0.0.6
	touch $@

# torchtitan 0.4 is written for torch 2.15, whatever TORCH is, and for the tokenizers before 1.0.
$(VENVS)/torchtitan/trainer.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install torch==2.15.0 grain==0.2.18 renderers==0.1.12 spmd_types==0.3.1 torch_remat==0.2.2 \
		torch_checkpointing==0.1.1 'datasets<4.8' 'pyarrow<26' 'tokenizers<1' einops pillow safetensors tensorboard \
		wandb pytest
	$(@D)/bin/pip install --no-deps torchtitan==0.4.0 attn-gym==0.0.17
	touch $@
