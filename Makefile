PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-all test-gpu lint

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These compare with references on the CPU, so they hide any GPU.
test: lint
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist worksteal

test-all: lint
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m ""

# Runs in the environment at hand if that has the dependencies, since a GPU needs its own build of torch.
test-gpu:
	if $(PYTHON) -c "import cloudpickle, networkx, pytest, rich, torch, transformers" 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) $(READY) && python=$(BIN)/python; fi && PYTHONPATH=$(CURDIR) $$python -m pytest -m "" tests/integration/test_gpu.py
