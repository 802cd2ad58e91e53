PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip --quiet --disable-pip-version-check
PYTEST := $(BIN)/pytest
MONITORING := deploy/kubernetes/components/monitoring

.PHONY: demo test test-quick test-kubernetes lint lab generate bench soak

demo: .venv/product
	$(BIN)/staygpu demo

# Tests in the lab mostly wait, so there are more workers than cores.
test: lint lab
	$(PYTEST) -n 4 --dist loadgroup

test-quick: lint
	$(PYTEST) -n 2 -m "not lab and not kubernetes"

test-kubernetes: lab
	$(PYTEST) -m kubernetes

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/development
	tests/lab/install

generate: .venv/development
	$(BIN)/python dashboards/generate.py >dashboards/staygpu.json
	$(BIN)/python $(MONITORING)/generate.py >$(MONITORING)/prometheusrule.yaml

bench: lab
	$(BIN)/python -m benchmarks.bench

soak: lab
	$(BIN)/python -m benchmarks.soak

.venv/product: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(PIP) install -r requirements.txt -e .
	@touch $@

.venv/development: .venv/product requirements-dev.txt
	$(PIP) install -r requirements-dev.txt
	@touch $@
