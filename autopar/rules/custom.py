"""Rules for the user's own operators."""

from __future__ import annotations

import itertools
import re
from typing import Any

import torch

from autopar._torch import OpOverload, overloads_of
from autopar.errors import OptionError
from autopar.ir.operators import Signature
from autopar.rules.registry import RULES, Entry
from autopar.rules.rule import Rule, line

USER_RULES: dict[object, Entry] = {}  # for `verify` to hand to its ranks


def register_rule(op: object, rule: Entry) -> None:
    """Say how `op` can be split, as in `register_rule(MyMatmul, "m k, k n -> m n")`. Do so on every rank.

    `op` is an `autograd.Function`, a `torch.library.custom_op` or an entry of `torch.ops`. `rule` is a line, a Rule,
    or a function that returns one from the call's arguments, in which tensors have only `shape` and `dtype`.
    """
    if isinstance(rule, str):
        if rule.count("->") != 1:
            raise OptionError(f"The rule {rule!r} needs one arrow, as in 'm k, k n -> m n'.")
        rule = Rule(rule, kind="matmul" if _multiplies(rule) else "")
    if not isinstance(rule, Rule) and not callable(rule):
        raise OptionError(f"A rule is a line such as 'm k, k n -> m n', not {rule!r}.")
    USER_RULES.update(dict.fromkeys(targets_of(op), rule))
    RULES.update(USER_RULES)


def _multiplies(text: str) -> bool:
    """Whether two operands share a factor that the result lacks, as in a product."""
    left, right = text.split("->")
    terms = [set(re.findall(r"\w+", term)) - {"_"} for term in left.split(",")]
    return any(a & b - set(re.findall(r"\w+", right)) for a, b in itertools.combinations(terms, 2))


def targets_of(op: object) -> list[Any]:
    function = getattr(op, "__self__", op)  # `MyFunction.apply` stands for its class
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        return [function]
    if found := [op] if isinstance(op, OpOverload) else overloads_of(op):
        return found
    raise OptionError(
        f"{op!r} is not an autograd.Function, a custom_op or an entry of torch.ops. A plain Python function needs no "
        "rule, since capture sees the operators inside it."
    )


def suggest_rule(op: Signature) -> str:
    """How to register the rule that an operator would have if it treated the rows of its first operand one by one."""
    function = getattr(op.target, "function", op.target)
    rows = next((x.shape[0] for x in op.operands if x.ndim), None)
    if not isinstance(function, type | OpOverload) or not all(x.shape[:1] == (rows,) for x in op.results):
        return ""
    terms = (
        [["n" if (dim, size) == (0, rows) else "_" for dim, size in enumerate(x.shape)] for x in side]
        for side in op[3:5]
    )
    name = function.__name__ if isinstance(function, type) else f"torch.ops.{function}"
    return f'. If it treats each row alone: autopar.register_rule({name}, "{line(*terms)}")'
