import multiprocessing
import os
from pathlib import Path

import pytest
import torch

# A fixed preset, so that no plan depends on how busy the machine is.
os.environ.update(OMP_NUM_THREADS="1", AUTOPAR_HARDWARE="cpu", AUTOPAR_CHECK_PASSES="1")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a library that asks on import must not start CUDA before the fork
# The forkserver starts from a fresh interpreter, which must find the helpers to load them ahead of the ranks.
SUPPORT = Path(__file__).parent / "support"
os.environ["PYTHONPATH"] = os.pathsep.join([str(SUPPORT), *filter(None, [os.getenv("PYTHONPATH")])])
OURS = ["autopar", "harness", "models", "zoo"]
SLOW_TO_IMPORT = ["pytest", "torch._inductor.compile_fx", "peft", "transformers.trainer", "lightning"]
multiprocessing.set_forkserver_preload([*OURS, *SLOW_TO_IMPORT, "frozen"])
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--nccl-model", action="store_true", help="run the ranks on NCCL's code path, and under its rules")


def pytest_configure(config):
    if config.getoption("--nccl-model"):
        os.environ["AUTOPAR_TEST_NCCL_MODEL"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("it needs CUDA, or the stand-in for it")
    if item.config.getoption("--nccl-model") and item.get_closest_marker("gloo_path"):
        pytest.skip("it counts the messages or the bytes of gloo's code path")
