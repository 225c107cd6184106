PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
ENVS := .venvs
STAND_IN := .venv/lib/libhost_cuda.so

# Each rank and each script imports torch anew, which takes several times as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

# The tests compare with references on the CPU, so they hide any GPU.
pytest = CUDA_VISIBLE_DEVICES= $(1)/pytest -n 2 --dist worksteal
pytest_on_stand_in = tests/support/host_cuda/run $(BIN)/pytest -n 2 --dist worksteal
files = $(patsubst %,tests/$(1)/test_%.py,$(2))

QUICK := tests/unit $(call files,distributed,custom_functions errors pitfalls speed_passes transfer)
# What leans most on the versions of Python, torch and the trainers.
CORE := $(call files,unit,repeats self_check unwrapped versions) \
	$(call files,distributed,api capture checkpoints compile custom_functions errors lazy local_batches local_collectives \
		nccl_rules parameters python_programs running_ahead) \
	$(call files,integration,accelerate lightning sentence_transformers trainer trainer_subclasses) \
	tests/distributed/test_pipeline.py::test_parity \
	$(addprefix --deselect tests/distributed/test_,compile.py::test_compiled_training_matches_one_device \
		local_batches.py::test_ranks_with_their_own_lengths)
RANDOM := $(call files,distributed,random_programs)
RANDOM_SCRIPTS := $(call files,distributed,random_scripts)
RANDOM_RANKS := $(call files,distributed,balancing random_ranks)
TRAINERS := $(call files,integration,accelerate lightning sentence_transformers trainer trainer_subclasses)
PYTHON_PROGRAMS := $(call files,distributed,python_programs)

PARTS := test test-sweeps test-random test-random-tokens test-random-large-runs test-random-scripts \
	test-random-ranks test-python-programs test-integrations test-trainers test-nccl-model test-stand-in-sweeps \
	test-newest-whole test-oldest test-between test-install
.PHONY: demo lint test-quick test-stand-in test-newest test-latest test-gpu test-all $(PARTS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@

$(STAND_IN): $(READY) $(wildcard tests/support/host_cuda/native/*)
	tests/support/host_cuda/build .venv

demo: $(READY)
	$(BIN)/python examples/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-quick: $(READY)
	$(call pytest,$(BIN)) $(QUICK)

test: lint test-stand-in
	$(call pytest,$(BIN))

test-stand-in: $(STAND_IN)
	$(pytest_on_stand_in) -m "cuda and not sweep"

test-all: $(PARTS)

test-stand-in-sweeps: $(STAND_IN)
	$(pytest_on_stand_in) -m "cuda and sweep"

test-sweeps: $(READY)
	$(call pytest,$(BIN)) -m sweep tests/unit tests/distributed \
		$(addprefix --ignore=,$(RANDOM) $(RANDOM_SCRIPTS) $(RANDOM_RANKS) $(PYTHON_PROGRAMS))

test-python-programs: $(READY)
	$(call pytest,$(BIN)) -m sweep $(PYTHON_PROGRAMS)

test-random: $(READY)
	$(call pytest,$(BIN)) -m sweep $(RANDOM) -k "not token"

test-random-tokens: $(READY)
	$(call pytest,$(BIN)) -m sweep $(RANDOM) -k "token and not _with_"

test-random-large-runs: $(READY)
	$(call pytest,$(BIN)) -m sweep $(RANDOM) -k "token and _with_"

test-random-scripts: $(READY)
	$(call pytest,$(BIN)) -m sweep $(RANDOM_SCRIPTS)

test-random-ranks: $(READY)
	$(call pytest,$(BIN)) -m sweep $(RANDOM_RANKS)

test-integrations: $(READY)
	$(call pytest,$(BIN)) -m sweep tests/integration $(addprefix --ignore=,$(TRAINERS))

test-trainers: $(READY)
	$(call pytest,$(BIN)) -m sweep $(TRAINERS)

# The ignored tests start their ranks by torchrun, which the model does not reach.
test-nccl-model: $(READY)
	$(call pytest,$(BIN)) --nccl-model tests/distributed tests/integration \
		$(addprefix --ignore=,$(call files,integration,examples nodes))

test-install: $(READY)
	$(call pytest,$(BIN)) -m install tests/integration/test_install.py

# The core tests in another environment: its name, its Python, and what uv is told. Each is a download of several GB.
define test_core
	.ci/environment $(ENVS)/$(1) $(2) $(3)
	$(call pytest,$(ENVS)/$(1)/bin) $(CORE)
endef

test-newest: $(READY)
	$(call test_core,newest,3.14,-c constraints-newest.txt)

test-newest-whole: $(READY)
	.ci/environment $(ENVS)/newest 3.14 -c constraints-newest.txt
	$(call pytest,$(ENVS)/newest/bin)

test-oldest: $(READY)
	.ci/environment $(ENVS)/oldest 3.11 -c constraints-oldest.txt
	$(call pytest,$(ENVS)/oldest/bin)

test-between: $(READY)
	$(call test_core,torch-2.12,3.12,"torch==2.12.*")
	$(call test_core,torch-2.14,3.13,"torch==2.14.*")
	$(call test_core,torch-2.15,3.12,"torch==2.15.*")

# It also lifts the upper bound on torch, to show whether that may move.
test-latest: $(READY)
	mkdir -p $(ENVS) && echo torch > $(ENVS)/any-torch.txt
	$(call test_core,latest,3.14,--upgrade --overrides $(ENVS)/any-torch.txt)

# Runs in the environment at hand if that has the dependencies, since a GPU needs its own build of torch.
test-gpu:
	if $(PYTHON) -c "import cloudpickle, networkx, pytest, rich, torch, transformers" 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) $(READY) && python=$(BIN)/python; fi && PYTHONPATH=$(CURDIR) $$python -m pytest -m "" tests/integration/test_gpu.py
