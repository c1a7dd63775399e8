PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint chaos failover endless generate
.PHONY: test-clients test-deployed test-upgrade test-vendors
.PHONY: bench bench-calls bench-load bench-sync bench-heavy

demo: .venv/installed  ## An agent fixes a test and outlives its runner.
	$(BIN)/tenure demo

test: .venv/installed  ## The tests that need only Python, on real Postgres, gRPC and processes.
	$(BIN)/python -m compileall -q services gen/python  # Tests start hundreds of processes.
	$(BIN)/pytest --numprocesses 3 --dist worksteal --ignore tests/clients --ignore tests/deployed \
		--ignore tests/upgrade/live

test-clients: .venv/installed-lint  ## The TypeScript and Go examples, and grpcurl.
	.ci/install-clients
	.ci/install-deployed  # For its balancer.
	scripts/generate-clients --check
	$(BIN)/pytest tests/clients

test-deployed: .venv/installed  ## The deploy files, and some tests behind HAProxy and PgBouncer.
	.ci/install-deployed
	$(BIN)/pytest --numprocesses 3 --dist loadfile --behind-proxies tests/deployed \
		tests/sync/test_moves.py tests/test_approvals.py tests/test_client_tools.py \
		tests/test_compaction_corners.py tests/test_turns.py

test-upgrade: .venv/installed  ## Runs the last release beside this code, and upgrades it under load.
	.ci/install-release
	$(BIN)/pytest --numprocesses 2 tests/upgrade/live

test-vendors: .venv/installed  ## Checks requests and default models against the newest SDKs and tables.
	rm -rf .tools/vendors
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target .tools/vendors \
		openai anthropic genai-prices litellm
	PYTHONPATH=$$PWD/.tools/vendors $(BIN)/pytest --numprocesses 2 tests/models/test_retirements.py \
		tests/models/test_vendors.py tests/models/test_random_histories.py

lint: .venv/installed-lint  ## Style, types, layers, protos and stale stubs.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	scripts/check-breaking
	fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(BIN)/python scripts/generate.py $$fresh \
		&& diff -r -x __pycache__ gen/python $$fresh

chaos: .venv/installed  ## The whole crash sweep, then the soak. SEED and FAULTS choose the run.
	SWEEP=all $(BIN)/pytest --numprocesses 2 tests/test_crash_sweep.py
	$(BIN)/python -m tests.chaos --seed $(or $(SEED),1) --faults $(or $(FAULTS),300)

failover: .venv/installed  ## Times takeovers.
	$(BIN)/python -m tests.benchmarks.failover

endless: .venv/installed  ## Times sessions of 5,000 turns, and the pause at a compaction.
	$(BIN)/python -m tests.benchmarks.endless

bench: .venv/installed  ## Compares the cost of a step. PEERS chooses with whom.
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m tests.benchmarks.compare tenure $(or $(PEERS),dbos floor) --repeat 5

bench-calls bench-load bench-sync bench-heavy: .venv/installed  ## Times calls, a full runner, sync, and heavy neighbours.
	$(BIN)/python -m tests.benchmarks.$(@:bench-%=%)

generate: .venv/installed-lint  ## Writes gen/ from proto/.
	$(BIN)/python scripts/generate.py
	.ci/install-clients
	scripts/generate-clients

$(BIN)/python:
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[test]'
	touch $@

.venv/installed-lint: .venv/installed
	$(INSTALL) --editable '.[test,lint]'
	touch $@
