PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
TOO_OLD := This needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.11

# Each of these takes an environment. pip would compile on one core, and the libraries' own tests too.
# A few files are for later Pythons, and do not compile.
venv = $(PYTHON) -c 'import sys, venv; sys.version_info >= (3, 11) or sys.exit("$(TOO_OLD)"); venv.main()' $(1)
pip = $(1)/bin/python -m pip install --quiet --no-compile
compile = $(1)/bin/python -m compileall -qq -j 0 -x '/tests/' fedsmear $(1)/lib > /dev/null 2>&1 || true

.PHONY: install install-predict demo docs test test-fast lint

install: .venv/installed
	@$(call compile,.venv)

install-predict:
	@$(call venv,.venv-predict)
	$(call pip,.venv-predict) --requirement requirements-predict.txt
	$(call pip,.venv-predict) --no-deps .
	@$(call compile,.venv-predict)

.venv/torch: pyproject.toml
	@$(call venv,.venv)
	$(BIN)/python cpu_torch.py
	@touch $@

.venv/product: .venv/torch
	$(call pip,.venv) --editable .
	@touch $@

.venv/installed: .venv/torch
	$(call pip,.venv) --editable '.[dev,detect,export,mlflow,ray,tensorboard]'
	@touch .venv/product $@

demo: .venv/product
	@$(call compile,.venv)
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
