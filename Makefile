PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A strict editable install links each file, so it is redone whenever the list of files changes.
SOURCES := $(sort $(shell find core plugins integrations adapters -name '*.py' -o -name '*.yaml' -o -name '*.sh' -o -path '*/assets/*'))
INSTALLED := $(VENV)/installed-$(firstword $(shell echo $(SOURCES) | cksum))

# The tests that compute, where the others mostly wait for servers and timers. They bear being run at a low priority.
COMPUTING := tests/core tests/plugins tests/insight/test_properties.py $(wildcard tests/integrations/test_*.py)

.PHONY: install demo test test-computing test-waiting test-node test-operators lint benchmark chart

# pip compiles what it installs, but not an editable install. With PYTHONDONTWRITEBYTECODE, each start would then do it.
install: $(INSTALLED)
	@$(BIN)/python -m compileall -q build/__editable__.*

demo: install
	$(BIN)/moorage demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The two parts of `test`, which .ci/run overlaps.
test-computing: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(COMPUTING)

test-waiting: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(addprefix --ignore=,$(COMPUTING))

# Some operators listen on every address, so they get a network of their own. The control plane is installed before that.
test-operators: install
	$(BIN)/python -c 'from tests.support.programs import find_programs; find_programs()'
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest tests/operators $(ARGS)

test-node: install
	$(BIN)/pytest tests/node --verbose --exitfirst

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks.speed --rounds 1
	$(BIN)/python -m benchmarks.admission
	$(BIN)/python -m benchmarks.peers --rounds 1
	$(BIN)/python -m benchmarks.questions
	$(BIN)/python -m benchmarks.failover --rounds 1
	$(BIN)/python -m benchmarks.reclaim --rounds 1
	$(BIN)/python -m benchmarks.backfill --seeds 1
	$(BIN)/python -m benchmarks.busy cost --seeds 1 --dialect native --dialect kueue
	$(BIN)/python -m benchmarks.busy live

chart: install
	$(BIN)/python -m deploy.generate

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]' --config-settings editable_mode=strict
	rm -f $(VENV)/installed-*
	touch $@
