PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
PIP := $(BIN)/python -m pip install --quiet --no-compile
# pip would compile on one core, and the libraries' own tests too. A few files are for later Pythons, and fail.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/tests/' fedsmear .venv/lib > /dev/null 2>&1 || true

.PHONY: install demo docs test test-fast lint

install: .venv/installed
	@$(COMPILE)

.venv/torch: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("This needs Python 3.11 or later. Add PYTHON=python3.11.")'
	$(PYTHON) -m venv .venv
	$(BIN)/python cpu_torch.py
	@touch $@

.venv/product: .venv/torch
	$(PIP) --editable .
	@touch $@

.venv/installed: .venv/torch
	$(PIP) --editable '.[dev,detect,export,mlflow,ray,tensorboard]'
	@touch .venv/product $@

demo: .venv/product
	@$(COMPILE)
	$(BIN)/fedsmear data synthetic $(DEMO)/smears
	$(BIN)/fedsmear simulate preset=demo data.root=$(DEMO)/smears out=$(DEMO)/run
	$(BIN)/fedsmear predict $(DEMO)/run/model $(DEMO)/smears --out $(DEMO)/cells.csv

docs: install
	$(BIN)/python docs/derive.py

# Three workers for two cores, since those that drive real processes often wait.
test: install
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder

test-fast: install
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
