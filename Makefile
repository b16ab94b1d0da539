PYTHON ?= python3
MINDSPORE_PYTHON ?= python3.12
VENV_INSTALL ?= $(@D)/bin/pip install
BIN := .venv/bin

.PHONY: setup demo test test-slurm test-mindspore lint check-wheel

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(VENV_INSTALL) --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python -m experiments.train data=demo model=tiny trainer.lr=5e-4 trainer.epochs=5

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=worksteal

test-slurm: setup
	tests/slurm/with-cluster $(BIN)/pytest tests/slurm

test-mindspore: .venv-mindspore/.installed
	.venv-mindspore/bin/pytest tests/ascend

.venv-mindspore/.installed: pyproject.toml constraints.txt
	$(MINDSPORE_PYTHON) -m venv .venv-mindspore
	grep -vE '^(numpy|pandas|pyarrow|scipy|scikit-learn)' constraints.txt >.venv-mindspore/constraints.txt
	$(VENV_INSTALL) --quiet --constraint .venv-mindspore/constraints.txt --editable '.[mindspore,test]'
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: setup
	.ci/check-wheel
