"""These tests need the stand-in for CUDA: `make test-stand-in`."""

import sys

collect_ignore_glob = [] if "host_cuda" in sys.modules else ["test_*.py"]
