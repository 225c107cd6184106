"""The notation for how an operator can be split.

A rule names the factors of each dimension of each tensor operand and result, as einsum does:

    m k, k n -> m n          splitting m or n splits the result; k is missing from it, so splitting k leaves a sum
    ... k, n k, +n -> ... n  `...` is any leading dimensions, which broadcast; `+` marks an operand that is added once
    b (h d) -> b h d         a dimension may be a product of factors
    b (k=3 d) -> b (k d)     a size may be given where the shapes leave it open
    b !s -> b s              a factor with `!` must stay whole
    b _ -> b _               `_` is a dimension that stays whole, of any size
    b ~y -> b y              a window slides along `~y`, whose size may differ; only an algorithm can split it

A dimension of size 1 broadcasts. Terms for optional operands that a call leaves out are dropped from the end.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from autopar.errors import OptionError
from autopar.ir.layout import Shape, Split
from autopar.ir.operators import FactorSplit

Term = tuple[tuple[str, ...], ...]  # a tensor's dimensions, each a product of factors


class Place(Protocol):
    """One rank's share of an operator."""

    device: Any

    @property
    def result_shapes(self) -> Sequence[Shape]: ...
    def is_split(self, factor: str) -> bool: ...
    def size(self, factor: str) -> int: ...
    def offset(self, factor: str) -> int: ...
    def group(self, *factors: str) -> Any: ...


class Named(Protocol):
    @property
    def name(self) -> str: ...


class KernelCall(NamedTuple):
    """A function and its arguments, as one rank calls it."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def call(target: Callable[..., object], *args: object, **kwargs: object) -> KernelCall:
    return KernelCall(target, args, kwargs)


class Float8Work(NamedTuple):
    """What a product in float8 does besides multiplying."""

    share: float  # of its FLOPs that run in float8
    cast_elements: int  # forward and backward together
    # For each scale: the factors over whose ranks its largest magnitude is taken, and those along which it varies.
    scales: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]


@dataclass(frozen=True)
class Rule:
    """How an operator can be split. `text` is a line in the notation above."""

    text: str
    # Sets of operands in which the operator is jointly linear, so that partial sums may pass through it.
    linear: tuple[tuple[int, ...], ...] = ()
    # Gives the call that a rank makes, from its Place and the tensor operands. None keeps the original call.
    # A built-in one asks the Place for any size that may change, so that lowering knows when to ask it again.
    local: Callable[..., KernelCall | None] | None = None
    # Factors of which a rank must hold one range, since `local` uses its offset.
    ranged: tuple[str, ...] = ()
    # Factors across which `local` exchanges statistics itself: how often in forward and in backward.
    exchanges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    # "matmul" multiplies and adds over all its factors, "table" looks rows up, "loss" consumes logits, "norm" rescales
    # rows, and a "view" moves no data.
    kind: str = ""
    flops: float | None = None
    # Whether the real operator, and not a stand-in, must run on empty operands, as it has an addend to apply.
    runs_empty: bool = False
    # Short for offering SUMMA: the operator is nothing but a matrix product plus its addend.
    summa: bool = False
    # Other ways to run the operator, which the search prices beside the plain one.
    algorithms: tuple[Named, ...] = ()  # instances of Algorithm
    # Results that are an operand handed on unchanged, and so keep its layout: {result: operand}.
    hands_on: Mapping[int, int] = field(default_factory=dict)

    # Whether it holds although a tensor has no entries, since only dimensions that stay whole are empty.
    takes_empty: bool = False
    # The share of a large matrix product's speed at which its FLOPs run.
    efficiency: float = 1.0
    # For an operator that is made of several: the bytes that they move between them, and how many more there are.
    inner_bytes: float = 0
    inner_operators: int = 0
    # The factor of a causal attention's queries. Half of its FLOPs are skipped, but fewer of a later query's.
    triangular: str = ""
    # Whether its backward is linear in the gradient, so that it may run on a partial one.
    linear_backward: bool = True
    # It is a fused attention, which has a rate of its own. On a GPU it computes only the `visible` share of its scores.
    attends: bool = False
    visible: float = 1.0
    float8: Float8Work | None = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class Factors:
    """A rule, bound to the shapes of one call."""

    rule: Rule
    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    sizes: dict[str, int]
    whole: frozenset[str]
    addends: frozenset[int]
    windows: frozenset[str] = frozenset()

    @property
    def mixing(self) -> frozenset[str]:
        """The factors whose entries affect one another, so that ranks which split them have to communicate."""
        scales = self.rule.float8.scales if self.rule.float8 else ()
        return self.windows.union(self.rule.exchanges, *(over for over, _ in scales))

    @property
    def flops(self) -> float:
        if self.rule.flops is not None:
            return self.rule.flops
        return 2.0 * math.prod(self.sizes.values()) if self.rule.kind == "matmul" else 0.0

    def is_summed(self, factor: str) -> bool:
        return not any(factor in dim for term in self.results for dim in term)


def bind(rule: Rule, operands: Sequence[Shape], results: Sequence[Shape]) -> Factors:
    def fail(why: str) -> OptionError:
        return OptionError(f"The rule '{rule.text}' does not fit the shapes {[*operands]} -> {[*results]}: {why}.")

    left, arrow, right = rule.text.partition("->")
    texts = left.split(",")[: len(operands)]
    if not arrow or len(texts) != len(operands) or len(right.split(",")) != len(results):
        raise fail("it needs one term per tensor operand, an arrow, and one term per result")
    addends = frozenset(number for number, text in enumerate(texts) if "+" in text)
    whole = set(re.findall(r"!(\w+)", rule.text))
    shapes = [*operands, *results]
    terms: list[Term] = []
    pairs: list[tuple[tuple[str, ...], int]] = []  # every dimension's factors, and its size
    for number, (text, shape) in enumerate(zip([*texts, *right.split(",")], shapes, strict=True)):
        words = re.findall(r"\.\.\.|\([^)]*\)|\w+", re.sub(r"!|=\d+", "", text))
        sliding = re.findall(r"~(\w+)", text)
        if "..." in words:
            at = words.index("...")
            words[at : at + 1] = [f"lead{i}" for i in range(len(shape) - len(words), -1, -1)]
        if len(words) != len(shape):
            raise fail(f"'{text.strip()}' has {len(words)} dimensions")
        dims = [tuple(word.strip("()").split()) for word in words]
        dims = [tuple(f"_{number}_{d}_{i}" if f == "_" else f for i, f in enumerate(dim)) for d, dim in enumerate(dims)]
        names = [f for dim in dims for f in dim]
        whole |= {f for f in names if f.startswith("_") or names.count(f) > 1}
        terms.append(tuple(dim if size != 1 else () for dim, size in zip(dims, shape, strict=True)))
        pairs += [pair for pair, word in zip(zip(dims, shape, strict=True), words, strict=True) if word not in sliding]

    sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", rule.text)}
    _solve_sizes(sizes, pairs)
    for dim, size in pairs:
        if size == 1:
            sizes |= {f: 1 for f in dim if f not in sizes}
        elif any(f not in sizes for f in dim) or math.prod(sizes[f] for f in dim) != size:
            raise fail(f"({' '.join(dim)}) cannot be {size}")
    count = len(operands)
    if rule.local is None:  # then nothing tells the operator to make only a part of a new dimension
        whole |= sizes.keys() - {f for term in terms[:count] for dim in term for f in dim}
    windows = frozenset(re.findall(r"~(\w+)", rule.text))
    return Factors(rule, tuple(terms[:count]), tuple(terms[count:]), sizes, frozenset(whole), addends, windows)


def _solve_sizes(sizes: dict[str, int], pairs: list[tuple[tuple[str, ...], int]]) -> None:
    """Fill in sizes from dimensions that have one unknown factor. Those of size 1 count last: they may broadcast."""
    while True:
        open_pairs = [(dim, size) for dim, size in pairs if sum(f not in sizes for f in dim) == 1]
        if not open_pairs:
            return
        dim, size = min(open_pairs, key=lambda pair: pair[1] == 1)
        known = math.prod(sizes[f] for f in dim if f in sizes)
        sizes[next(f for f in dim if f not in sizes)] = 1 if size == 1 else size // max(1, known)


def dims(count: int, whole: Sequence[int] = ()) -> list[str]:
    """Factor names for `count` dimensions, with `_` at those in `whole`."""
    blocked = {dim % max(count, 1) for dim in whole}
    return ["_" if dim in blocked else f"d{dim}" for dim in range(count)]


def line(operands: Sequence[Sequence[str]], results: Sequence[Sequence[str]]) -> str:
    return " -> ".join(", ".join(" ".join(term) for term in side) for side in (operands, results))


def split_of(term: Term, factors: Factors, split: FactorSplit) -> Split | None:
    """How a tensor is split when a factor is, or None if it lacks the factor."""
    for dim, names in enumerate(term):
        if split.factor in names:
            at = names.index(split.factor)
            sizes = [factors.sizes[name] for name in names]
            return Split(dim, math.prod(sizes[:at]) * split.outer, math.prod(sizes[at + 1 :]) * split.inner)
    return None


def factor_split(term: Term, factors: Factors, reading: int, split: Split) -> FactorSplit | None:
    """The factor split that splits a tensor in this way, if the rule allows one."""
    sizes = [factors.sizes[name] for name in term[split.dim]]
    for at, name in enumerate(term[split.dim]):
        before, after = math.prod(sizes[:at]), math.prod(sizes[at + 1 :])
        if split.outer % before == 0 and split.inner % after == 0:
            outer, inner = split.outer // before, split.inner // after
            allowed = name not in factors.whole and (outer == 1 or name not in factors.rule.ranged)
            if allowed and sizes[at] > outer * inner and (outer == inner == 1 or name not in factors.windows):
                return FactorSplit(reading, name, outer, inner)
    return None
