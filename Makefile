PYTHON ?= python3
BIN := .venv/bin
# Three labs share the machine, so their servers would only waste CPU on further threads.
PYTEST := GOMAXPROCS=1 $(BIN)/pytest -n 3 --dist worksteal
SMOKE_TESTS := not lab or smoke

.PHONY: test test-remaining test-all e2e lint demo lab bench update-versions

test: lint
	$(PYTEST) -m "$(SMOKE_TESTS)" $(ARGS)

test-remaining: $(BIN)/.installed
	$(PYTEST) -m "not ($(SMOKE_TESTS))" $(ARGS)

test-all: lint
	$(PYTEST) $(ARGS)

e2e: $(BIN)/.installed
	$(BIN)/python -m lab.real $(ARGS)

lint: $(BIN)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

demo: $(BIN)/.installed
	$(BIN)/python -m lab demo

lab: $(BIN)/.installed
	$(BIN)/python -m lab up

bench: $(BIN)/.installed
	$(BIN)/python -m benchmarks $(ARGS)

update-versions: $(BIN)/.installed
	$(BIN)/python -m tools.update_versions $(ARGS)

# pyinfra writes no bytecode, so an editable install would be compiled anew by every run.
$(BIN)/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q src deploys facts operations templates
	touch $@
