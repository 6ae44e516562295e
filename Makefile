PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/densenas demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -rs

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) -e '.[cpu]'
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) -e '.[cpu,heic,openvino,parquet,tensorboard,dev]'
ifeq ($(shell uname -sm),Linux x86_64)
	@# GPU libraries that need no card. onnxruntime-gpu would overwrite onnxruntime, so it stays apart.
	$(INSTALL) tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings
	$(INSTALL) --no-deps --upgrade --target .venv/onnxruntime-gpu onnxruntime-gpu==1.32.0
endif
	touch $@
