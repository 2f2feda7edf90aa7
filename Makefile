PYTHON ?= python3
# Linux without an NVIDIA GPU gets PyTorch's CPU build. TORCH_INDEX=URL takes that index's instead.
TORCH_INDEX ?=
TORCH_CPU_INDEX = https://download.pytorch.org/whl/cpu
INSTALL = -m pip install --quiet --constraint constraints.txt
KERNELS = $(wildcard train/guessgym_train/engine/tree/kernels/c/*)
# An environment counts as made only if it was finished, in this folder, and still starts.
usable = $(shell grep -qxF '$(CURDIR)' $1/installed 2>/dev/null && $1/bin/python -c '' 2>/dev/null && echo yes)
remake = $(if $(call usable,$1),,FORCE)
fresh = $(if $(call usable,$1),,$(PYTHON) -m venv --clear $1)

.PHONY: install train test test-quick test-gpu lint FORCE
install: .venv/installed

train: .venv/installed
	.venv/bin/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no \
		--dynamo_backend no train/grpo.py $(ARGS)

test: .venv/installed .venv-legacy/installed
	GUESSGYM_LEGACY_VENV=.venv-legacy .venv/bin/pytest --numprocesses 3 --dist worksteal $(ARGS)

test-quick: .venv/installed
	.venv/bin/pytest --numprocesses 2 --dist worksteal -m "not slow" $(ARGS)

test-gpu: .venv/installed
	@.venv/bin/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else \
		"PyTorch finds no CUDA GPU here, so nothing was tested.")'
	GUESSGYM_TEST_DEVICE=cuda .venv/bin/pytest tests/train/engine
	.venv/bin/python scripts/benchmark.py --only beer long hints
	.venv/bin/guessgym train --device cuda --max_steps 40 --report_to none \
		--output_dir "$$(mktemp -d)/run"

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports
	.venv/bin/mypy

.venv/installed: pyproject.toml constraints.txt $(KERNELS) $(call remake,.venv)
	@$(PYTHON) scripts/before_install.py
	$(call fresh,.venv)
	@.venv/bin/python scripts/install_torch.py --constraints constraints.txt \
		--cpu-index '$(TORCH_CPU_INDEX)' --index '$(TORCH_INDEX)'
	.venv/bin/python $(INSTALL) --editable '.[train,verifiers,reasoning-gym,mcp,demo,dev]'
	@echo '$(CURDIR)' > $@

# verifiers 0.3.1, without torch
.venv-legacy/installed: pyproject.toml $(call remake,.venv-legacy) | .venv/installed
	$(call fresh,.venv-legacy)
	.venv-legacy/bin/python -m pip install --quiet --editable . verifiers==0.3.1
	@echo '$(CURDIR)' > $@
