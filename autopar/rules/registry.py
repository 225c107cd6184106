"""Finds an operator's rules. An entry is a rule, or a function that gets the call's arguments and returns rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from autopar._torch import OpOverload, is_composite
from autopar.ir.operators import Signature
from autopar.rules.algorithm import Algorithm
from autopar.rules.rule import Factors, Rule, bind
from autopar.rules.summa import SUMMA

# A function gets TensorTypes for tensors. It returns None for a call that cannot be split.
Entry = Rule | str | Callable[..., Rule | str | Sequence[Rule] | None]
F = TypeVar("F", bound=Entry)

RULES: dict[Any, Entry] = {}


def register(*ops: Any) -> Callable[[F], F]:
    def add(entry: F) -> F:
        RULES.update(dict.fromkeys(ops, entry))
        return entry

    return add


def elementwise(*args: Any, **kwargs: Any) -> str:
    count = sum(hasattr(x, "shape") for x in (*args, *kwargs.values()))
    return ", ".join(["..."] * count) + " -> ..."


def entry_for(target: Any) -> Entry | None:
    entry = RULES.get(getattr(target, "function", target))
    if entry is None and isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags:
        return None if is_composite(target) else elementwise
    return entry


def keeps_whole(op: OpOverload) -> bool:
    """Whether capture should record a composite operator as it is. `reshape` may or may not be a view."""
    losses = torch.ops.aten.cross_entropy_loss.default, torch.ops.aten.nll_loss_nd.default
    return (op in RULES and not op.is_view) or op in losses


def algorithms_of(rule: Rule) -> dict[str, Algorithm]:
    return {each.name: each for each in (*rule.algorithms, *([SUMMA] if rule.summa else []))}


def factors_of(signature: Signature) -> tuple[Factors, ...]:
    """The ways to read an operator as factors. Without any, it runs on whole operands."""
    entry = entry_for(signature.target)
    if callable(entry):
        args, kwargs = signature.arguments(signature.operands)
        if hasattr(signature.target, "arguments"):  # it holds its other arguments itself
            args, kwargs = signature.target.arguments(args)
        found = entry(*args, **kwargs)
    else:
        found = entry
    shapes = [x.shape for x in signature.operands], [x.shape for x in signature.results]
    if entry is elementwise and len(shapes[1]) != 1:
        return ()
    if found is None or (any(0 in shape for side in shapes for shape in side) and not getattr(found, "takes_empty", 0)):
        return ()
    rules = [found] if isinstance(found, Rule | str) else found
    return tuple(bind(Rule(rule) if isinstance(rule, str) else rule, *shapes) for rule in rules)
