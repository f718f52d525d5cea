PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: run setup test test-full test-fast test-setup lint format proto dashboard clean

run: setup
	@exec $(BIN)/tidegate serve $(MODEL)

setup: .venv/.installed
	@$(BIN)/tidegate install-engine sglang > /dev/null

# Everything is downloaded first, because the tests run with no network.
test: lint test-setup
	tests/isolated $(BIN)/pytest -n auto --maxprocesses 4 -m 'not engine and not slow'
	tests/isolated $(BIN)/pytest -m 'engine and not slow' $(ARGS)

test-full: lint test-setup
	tests/isolated $(BIN)/pytest -n auto --maxprocesses 4 -m 'not engine'
	tests/isolated $(BIN)/pytest -m engine $(ARGS)

test-fast: .venv/.dev-installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m 'not engine and not slow' $(ARGS)

test-setup: .venv/.dev-installed
	$(BIN)/python -m tests.prepare

lint: .venv/.dev-installed build/types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy deploy/monitoring/dashboard.py

format: .venv/.dev-installed
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format

# The oldest generator that pyproject.toml allows, since the stubs refuse a runtime older than it.
proto: build/types
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.76.0 mypy-protobuf==3.7.0
	PATH="$(CURDIR)/build/protoc/bin:$$PATH" python -m grpc_tools.protoc -Ibuild/types \
	  $(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=build/types) tidegate/controller/admin/admin.proto

dashboard: .venv/.dev-installed
	$(BIN)/python deploy/monitoring/dashboard.py > deploy/monitoring/grafana/dashboards/tidegate.json

clean:
	rm -rf .venv build dist *.egg-info

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tidegate needs Python 3.11 or later; try: make PYTHON=python3.12")'
	@echo '==> Installing Tidegate and Ray into .venv'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	@touch $@

.venv/.dev-installed: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

# mypy and protoc need the packages in a real tidegate/ folder.
build/types:
	mkdir -p $@/tidegate
	for package in adapters controller workers; do ln -s ../../../$$package $@/tidegate/; done
