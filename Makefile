PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip --quiet --disable-pip-version-check --no-cache-dir
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest
MONITORING := deploy/kubernetes/components/monitoring

.PHONY: demo test test-all test-quick test-kubernetes test-guest test-current simulate lint lab generate bench soak

demo: .venv/product
	$(BIN)/staygpu demo

# Safe on any machine: it writes only to the checkout and to a scratch directory, which it removes.
test test-quick: lint
	@scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	  HOME=$$scratch TMPDIR=$$scratch $(PYTEST) -n 4 --dist worksteal -m "not lab and not kubernetes and not guest"
	@echo
	@echo "Not run: the stories on real Docker, Ollama, systemd and Kubernetes, and any test that is listed above as skipped."
	@echo "'make test-all' runs everything. It needs root on a spare x86-64 Debian machine, where it installs packages."

# Tests in the lab mostly wait, so there are more workers than cores. The guest needs both cores to itself.
test-all: lab lint
	$(PYTEST) -n 4 --dist loadgroup -m "not guest and not current"
	$(PYTEST) -m guest

test-kubernetes: lab .venv/development
	$(PYTEST) -m kubernetes

test-guest: lab .venv/development
	$(PYTEST) -m guest

# The stories on llama.cpp and on the guest of Debian's unstable suite. That moves, so they are not part of test-all.
test-current: export SUITE := sid
test-current: lab .venv/development
	$(PYTEST) -m "current or guest"

# SEED picks other histories. A failure prints the shortest history that it could find.
simulate: .venv/development
	HISTORIES=2000 $(PYTEST) -n 2 tests/loop/test_simulation.py

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab:
	tests/lab/install

generate: .venv/development
	$(BIN)/python dashboards/generate.py >dashboards/staygpu.json
	$(BIN)/python $(MONITORING)/generate.py >$(MONITORING)/prometheusrule.yaml

bench: lab .venv/development
	$(BIN)/python -m benchmarks.bench

soak: lab .venv/development
	$(BIN)/python -m benchmarks.triggers
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.troubles

.venv/product: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(PIP) install -r requirements.txt -e .
	@touch $@

.venv/development: .venv/product requirements-dev.txt
	$(PIP) install -r requirements-dev.txt
	@touch $@
