PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install -q -c constraints.txt

.PHONY: demo test pairs lint docs picture benchmark cuda

demo: .venv/.core
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m 'not slow'

pairs: .venv/.dev
	ALL_PAIRS=1 $(BIN)/python -m pytest -q -n 2 test/test_pairs.py
	$(BIN)/python -m pytest -q -n 2 -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.core
	$(BIN)/python docs/write_settings.py

picture: .venv/.dev
	$(BIN)/python docs/draw_report.py

benchmark: .venv/.dev
	$(INSTALL) -e '.[benchmark]'
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/sooner.py
	$(BIN)/python benchmarks/in_time.py
	$(BIN)/python benchmarks/in_time.py --cores
	$(BIN)/python benchmarks/scaling.py

# Runs in the environment of PYTHON, which must have a CUDA build of torch, pytest, mujoco, mpe2 and the atari extra.
CUDA_REPORT ?= cuda.md
cuda:
	PYTHONPATH=$(CURDIR):$$PYTHONPATH $(PYTHON) benchmarks/cuda.py --out $(CUDA_REPORT)

.venv/.core: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.core
	$(INSTALL) -e '.[dev]'
	touch $@
