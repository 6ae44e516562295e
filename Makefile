PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint device cpp lowest first-run

demo: .venv/installed
	$(BIN)/densenas demo

test: .venv/installed-dev
	@# Many tests start a process, which would compile the source again where Python keeps no cache.
	$(BIN)/python -m compileall -q packages tests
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
	$(INSTALL) -e '.[cpu,heic,labelling,litert,openvino,parquet,tensorboard,dev]'
ifeq ($(shell uname -sm),Linux x86_64)
	@# GPU libraries that need no card. onnxruntime-gpu would overwrite onnxruntime, so it stays apart.
	$(INSTALL) tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings
	$(INSTALL) --no-deps --upgrade --target .venv/onnxruntime-gpu onnxruntime-gpu==1.32.0
	@# MediaPipe would bring another OpenCV.
	$(INSTALL) --no-deps --upgrade --target .venv/mediapipe mediapipe==1.5.0 absl-py certifi
endif
	touch $@

# The built wheel, with the lowest version of each dependency that pyproject.toml allows.
lowest: .venv/installed-dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --quiet --python .venv/lowest --resolution lowest-direct \
		--reinstall-package densenas '.[cpu]'

first-run: lowest
	$(BIN)/pytest -n 2 tests/first_run.py

# For the tests of --host: Python 3.8 with NumPy and onnxruntime alone. These two need micromamba.
device: .venv/device/installed
# For the tests of the C++ example.
cpp: .venv/cpp/installed

.venv/device/installed: | .venv/installed
	micromamba create -qy -p $(@D) -c conda-forge python=3.8 pip
	$(@D)/bin/pip install -q --no-deps numpy==1.24.4 onnxruntime==1.19.2
	$(@D)/bin/pip install -q --no-deps --upgrade --target .venv/tflite-runtime tflite-runtime==2.14.0
	touch $@

.venv/cpp/installed: | .venv/installed
	micromamba create -qy -p $(@D) -c conda-forge 'onnxruntime-cpp=1.24.2=*cpu'
	touch $@
