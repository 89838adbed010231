# Each target makes its own virtual environment. It needs Python 3.10 or later, and nothing else.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker takes whole files, so a module's fixtures are built once. Each also loads torch, so
# more than a few would cost gigabytes and gain little.
PYTEST := $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test drills lint bench

demo: $(VENV)/.demo
	$(BIN)/slimcast demo $(if $(DATA),--data "$(DATA)")

test: $(VENV)/.dev
	$(PYTEST) -m "not drill"

drills: $(VENV)/.dev
	$(PYTEST) -m drill

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)-peers/.peers
	$(VENV)-peers/bin/python -m benchmarks.peers $(if $(DATA),"$(DATA)")

$(VENV)-peers/.peers: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --editable ".[peers]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra that is installed.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(if $(filter demo,$*),--no-compile) --editable ".[$*]"
	touch $@
