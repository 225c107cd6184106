"""How each operator can be split: a file per family. The notation is in `rule.py`."""

from autopar.rules import (
    attention_variants,
    elementwise,
    experts,
    float8,
    indexing,
    linalg,
    losses,
    matmul,
    norms,
    packed,
    recurrent,
    reductions,
    shapes,
    tables,
    windows,
)
from autopar.rules.registry import RULES, factors_of, keeps_whole

__all__ = [
    "RULES",
    "attention_variants",
    "elementwise",
    "experts",
    "factors_of",
    "float8",
    "indexing",
    "keeps_whole",
    "linalg",
    "losses",
    "matmul",
    "norms",
    "packed",
    "recurrent",
    "reductions",
    "shapes",
    "tables",
    "windows",
]
