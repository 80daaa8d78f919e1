# Every target but gpu-report sets up its own environment in $(VENV).
PYTHON ?= python3
VENV ?= .venv
REPORT ?= bench/results/gpu-report.md
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed

.PHONY: demo test lint bench detector gpu-budget gpu-report install

demo: install
	$(BIN)/s2fnet demo $(ARGS)

test: install
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m bench $(ARGS)

detector: install
	$(BIN)/python -m detector $(ARGS)

gpu-budget: install
	$(BIN)/python -m bench.budget $(ARGS)

gpu-report:
	$(PYTHON) -m bench.gpu_report $(REPORT) $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py s2f_kernels/ops/srm/bank.py $(wildcard csrc/*.h csrc/*/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --editable '.[dev]'
	cuda=$$($(BIN)/python -c 'import torch; print(torch.version.cuda if torch.cuda.is_available() else "")') && \
	if [ -n "$$cuda" ]; then $(BIN)/pip install "cupy-cuda$${cuda%%.*}x>=14"; fi
	touch $@
