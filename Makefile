PYTHON ?= python3
INSTALL = -m pip install --quiet --constraint constraints.txt

.PHONY: install train test lint
install: .venv/installed

train: .venv/installed
	.venv/bin/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no \
		--dynamo_backend no train/grpo.py $(ARGS)

test: .venv/installed .venv-legacy/installed
	GUESSGYM_LEGACY_VENV=.venv-legacy .venv/bin/pytest $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) --editable '.[train,verifiers,dev]'
	touch $@

# verifiers 0.3.1, without torch
.venv-legacy/installed: pyproject.toml
	$(PYTHON) -m venv .venv-legacy
	.venv-legacy/bin/python -m pip install --quiet --editable . verifiers==0.3.1
	touch $@
