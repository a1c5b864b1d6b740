# Every target does its own set-up, in .venv/ and .tools/. PYTHON picks the interpreter.
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: model chaos simulate mutants demo test test-partitions test-python test-slow
.PHONY: tools lint bench bench-features matrix server

# Many tests wait on servers, so four at a time keep two cores busy.
PARALLEL := -n 4 --dist worksteal
QUICK := $(PARALLEL) -m "not slow"

demo: .venv/.has-core server
	.venv/bin/perdure demo

test: .venv/.has-dev server
	.venv/bin/python -m pytest $(QUICK) $(ARGS)

test-partitions: .venv/.has-dev server
	PERDURE_PARTITIONS=4 PERDURE_TEST_COLD=1 .venv/bin/python -m pytest -p tests.support.behaviour $(QUICK) $(ARGS)

test-python: server
	@bash scripts/test-python.sh $(or $(VERSION),3.14) $(QUICK) $(ARGS)

test-slow: .venv/.has-dev server tools
	.venv/bin/python -m pytest $(PARALLEL) -m slow $(ARGS)

lint: .venv/.has-dev
	@bash scripts/install-luacheck.sh
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/python scripts/lint_lua.py

bench: .venv/.has-bench server
	.venv/bin/python -m benchmarks $(ARGS)

bench-features: .venv/.has-bench server
	.venv/bin/python -m benchmarks.features $(ARGS)

simulate: .venv/.has-dev
	.venv/bin/python -m tests.verification.simulation --seeds $(or $(SEEDS),0:10000) $(ARGS)

mutants: .venv/.has-dev
	.venv/bin/python -m tests.verification.simulation.mutants

model: .venv/.has-dev server
	@bash scripts/install-tlc.sh
	.venv/bin/python -m tests.verification.model $(ARGS)

chaos: .venv/.has-dev server
	.venv/bin/python -m tests.verification.chaos $(ARGS)

matrix:
	@bash scripts/matrix.sh $(QUICK) $(ARGS)

server:
	@bash scripts/install-server.sh

tools: .venv/.has-dev
	@bash scripts/install-tools.sh
	@bash scripts/install-postgres.sh
	@bash scripts/install-tlc.sh

.venv/.has-%: pyproject.toml constraints.txt
	@bash scripts/install-python.sh .venv $(filter-out core,$*)
	@touch $@
