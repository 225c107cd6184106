"""Finds an operator's rules. An entry is a rule, or a function that gets the call's arguments and returns rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from autopar._torch import OpOverload, is_composite
from autopar.ir.operators import Signature
from autopar.rules.algorithm import Algorithm
from autopar.rules.rule import Factors, Rule, bind, line
from autopar.rules.summa import SUMMA

# A function gets TensorTypes for tensors. It returns None for a call that cannot be split.
Entry = Rule | str | Callable[..., Rule | str | Sequence[Rule] | None]
F = TypeVar("F", bound=Entry)

RULES: dict[object, Entry] = {}
DERIVED_RULES: dict[object, Entry] = {}  # of the operators without one that captures have met


def register(*ops: Any) -> Callable[[F], F]:
    def add(entry: F) -> F:
        RULES.update(dict.fromkeys(ops, entry))
        return entry

    return add


def elementwise(*args: Any, **kwargs: Any) -> str:
    count = sum(hasattr(x, "shape") for x in (*args, *kwargs.values()))
    return ", ".join(["..."] * count) + " -> ..."


class BySignature:
    """An entry that needs the types of the results too."""

    def __call__(self, op: Signature, *args: Any, **kwargs: Any) -> Rule | None:
        raise NotImplementedError


class Batched(BySignature):
    """The entry of an operator that treats its leading dimensions alike, which broadcast between its operands.

    `cores` has, for each tensor operand, how many of its last dimensions stay whole. The last number also holds for any
    further operands. A function in their place gets the call's arguments, and returns them or None.
    """

    def __init__(self, *cores: Any, kind: str = "", flops: Callable[..., float] | None = None) -> None:
        self._cores, self._kind, self._flops = cores, kind, flops

    def __call__(self, op: Signature, *args: Any, **kwargs: Any) -> Rule | None:
        given = self._cores[0](*args, **kwargs) if callable(self._cores[0]) else self._cores
        if given is None or not all(x.numel for x in op.operands):
            return None
        cores = [min(given[min(at, len(given) - 1)], x.ndim) for at, x in enumerate(op.operands)]
        lead = max(x.ndim - core for x, core in zip(op.operands, cores, strict=True))
        if any(x.numel and x.ndim < lead for x in op.results):
            return None
        # A result that the call does not ask for is empty.
        results = [["...", *"_" * (x.ndim - lead)] if x.numel else ["_"] * x.ndim for x in op.results]
        flops = self._flops and self._flops(*args, **kwargs)
        return Rule(
            line([["...", *"_" * core] for core in cores], results), kind=self._kind, flops=flops, takes_empty=True
        )


def entry_for(target: object) -> Entry | None:
    """A library's kernel may carry the `rule` that its trial has shown."""
    entry = RULES.get(function := getattr(target, "function", target)) or getattr(target, "rule", None)
    if entry is None and isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags:
        return None if is_composite(target) else elementwise
    return entry or DERIVED_RULES.get(function)


def is_derived(target: object) -> bool:
    function = getattr(target, "function", target)
    return function in DERIVED_RULES and function not in RULES and not getattr(target, "rule", None)


def keeps_whole(op: object) -> bool:
    """Whether capture should record a composite operator or a function as it is. `reshape` may or may not be a view."""
    losses = torch.ops.aten.cross_entropy_loss.default, torch.ops.aten.nll_loss_nd.default
    return (op in RULES and not getattr(op, "is_view", False)) or op in losses


def algorithms_of(rule: Rule) -> dict[str, Algorithm]:
    algorithms = *rule.algorithms, *([SUMMA] if rule.summa else [])
    return {each.name: each for each in algorithms if isinstance(each, Algorithm)}


def factors_of(signature: Signature) -> tuple[Factors, ...]:
    """The ways to read an operator as factors. Without any, it runs on whole operands."""
    entry = entry_for(signature.target)
    if callable(entry):
        args, kwargs = signature.arguments(signature.operands)
        if hasattr(signature.target, "arguments"):  # it holds its other arguments itself
            args, kwargs = signature.target.arguments(args)
        found = entry(signature, *args, **kwargs) if isinstance(entry, BySignature) else entry(*args, **kwargs)
    else:
        found = entry
    shapes = [x.shape for x in signature.operands], [x.shape for x in signature.results]
    if entry is elementwise and len(shapes[1]) != 1:
        return ()
    if found is None or (any(0 in shape for side in shapes for shape in side) and not getattr(found, "takes_empty", 0)):
        return ()
    rules = [found] if isinstance(found, Rule | str) else found
    return tuple(bind(Rule(rule) if isinstance(rule, str) else rule, *shapes) for rule in rules)
