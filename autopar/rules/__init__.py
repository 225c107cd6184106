"""How each operator can be split: a file per family. The notation is in `rule.py`."""

from autopar.rules import elementwise, indexing, layers, matmul, packed, reductions, shapes
from autopar.rules.registry import RULES, factors_of, keeps_whole

__all__ = [
    "RULES",
    "elementwise",
    "factors_of",
    "indexing",
    "keeps_whole",
    "layers",
    "matmul",
    "packed",
    "reductions",
    "shapes",
]
