PYTHON ?= python3
BIN := .venv/bin
# Tools are installed uncompiled, which halves the wait, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs benchmark

demo: .venv/installed
	$(BIN)/sgd-dynamics train --train-size 1536 --subset first --loss mse --lr 0.3 \
		--batch-size 32 --epochs 40

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist loadfile --nbmake tests notebooks

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-docs
	PATH=$(BIN):$$PATH zensical build --clean --strict

benchmark: .venv/installed-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@ $(if $(filter dev,$*),.venv/installed-docs)
