"""An automatic parallelizer for PyTorch."""

from autopar.api import autoparallelize, get_plan, make_plan, no_sync
from autopar.errors import AutoparError
from autopar.launch import launch
from autopar.plan import Plan

__all__ = ["AutoparError", "Plan", "autoparallelize", "get_plan", "launch", "make_plan", "no_sync"]
