"""Derives a rule for an operator that has none, by tracing through its forward and its backward.

    def forward(ctx, x, w):   return x @ w.T                      ->   a b, c b -> a c
    def backward(ctx, grad):  return grad @ w, grad.T @ x

Each rank will run the operator's own code on its shard, so that code is traced with a symbol for every size. A
dimension is split only with a proof: the code sets no condition on its size, uses that size for shapes alone, and every
operator inside passes the split on without communication. No sample values are involved.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Graph, Node

from autopar import _torch
from autopar.capture.arguments.call import Call, Use, Varying
from autopar.capture.builder import Setting
from autopar.capture.program import Program, capture
from autopar.capture.python_state.reads import Reads
from autopar.capture.symbols import Symbols, can_vary
from autopar.errors import GraphBreak
from autopar.ir.graph import (
    TensorType,
    ancestors,
    is_operator,
    operands,
    operator_name,
    outputs_of,
    result_types,
    symbolic_type,
)
from autopar.ir.layout import PARTIAL, REPLICATED, VARYING, Placement, Split
from autopar.ir.operators import Signature
from autopar.ir.sizes import Sizes, formulas_in, map_nest
from autopar.passes.simplify.normalize import REWRITES, normalize
from autopar.rules.registry import DERIVED_RULES, BySignature, entry_for, factors_of, is_derived, keeps_whole
from autopar.rules.rule import Rule, factor_split, line
from autopar.search.propagate import results
from autopar.search.shardings import Choice, split_choice, unsplit_choices

aten = torch.ops.aten
# The operators that may be given a split size, and at which position: it is then that of the rank's own result.
_SHAPE_ARGUMENTS = {aten.reshape.default: 1, aten.expand.default: 1, aten.full.default: 0}
_MOST_CHANGES = 2  # after which a value that the code reads is taken to keep changing, and it gets no rule
_MOST_PROOFS = 64  # for one operator, whose code may fix a size that keeps changing

# Functions that cannot be traced, and whose backward an integration knows to be linear in the gradients that it gets.
LINEAR_BACKWARDS: set[object] = set()


def derive_rules(program: Program, device: torch.device) -> None:
    """The tracing waits until a rule is asked for, with the sizes at hand. The program holds while the proofs do."""
    entries = {}
    for node in filter(is_operator, program.graph.nodes):
        function = getattr(node.target, "function", node.target)
        can_be_traced = isinstance(function, type | _torch.OpOverload) and "by_data" not in node.meta
        if can_be_traced and node.all_input_nodes and (entry_for(node.target) is None or is_derived(node.target)):
            if not (isinstance(entry := DERIVED_RULES.get(function), _Derived) and entry.device == device):
                entry = DERIVED_RULES[function] = _Derived(device)
            entries[function] = entry
    program.state.conditions += [functools.partial(entry.holds, entry.refresh()) for entry in entries.values()]


class _Proof(NamedTuple):
    """It holds for the sizes that `symbols` accepts. `products` are those of the forward pass."""

    symbols: Symbols
    text: str | None
    products: list[Signature]
    state: Reads


class _Derived(BySignature):
    """The entry of one operator."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._proofs: list[tuple[str, _Proof | None]] = []
        self._num_changes = 0  # of the Python values that the proofs have read

    def refresh(self) -> int:
        """Drops the proofs if a value has changed. Returns how often that has happened."""
        if not all(proof.state.hold() for _, proof in self._proofs if proof):
            self._proofs.clear()
            self._num_changes += 1
        return self._num_changes

    def holds(self, num_changes: int) -> bool:
        return self.refresh() == num_changes

    def __call__(self, op: Signature, *args: Any, **kwargs: Any) -> Rule | None:
        """An object among the arguments could change what the code does after it has been traced."""
        if getattr(op.target, "holds_objects", False) or not op.results or self._num_changes > _MOST_CHANGES:
            return None
        numbers = *_floats(op), *(size for kind in _inputs(op) for size in kind.shape)
        given = _with_floats(op, itertools.repeat(float)).arguments(op.operands)
        given = op.target.arguments(given[0]) if hasattr(op.target, "arguments") else given
        key = repr(map_nest((given, op.results), TensorType, lambda x: (x.ndim, *x[1:])))
        proofs = [proof for known, proof in self._proofs if known == key]
        if None in proofs:
            return None
        if not (proof := next((x for x in proofs if x and x.symbols.sizes_for(numbers) is not None), None)):
            proof = _prove(op, self.device) if len(self._proofs) < _MOST_PROOFS else None
            self._proofs += [(key, proof)] if len(self._proofs) < _MOST_PROOFS else []
        if proof is None or proof.text is None or (sizes := proof.symbols.sizes_for(numbers)) is None:
            return None
        flops = sum(factors.flops for each in proof.products for factors in factors_of(sizes.fill(each))[:1])
        return Rule(proof.text, kind="matmul" if proof.products else "", flops=flops, linear_backward=False)


def _floats(op: Signature) -> list[float]:
    """Those that a custom function takes as operands, since they change from call to call."""
    return [x for x in op.args if type(x) is float] if hasattr(op.target, "arguments") else []


def _with_floats(op: Signature, floats: Iterable[object]) -> Signature:
    given = iter(floats)
    return op._replace(args=tuple(next(given) if type(x) is float else x for x in op.args)) if _floats(op) else op


def _inputs(op: Signature) -> list[TensorType]:
    """The operands, and a gradient for each result."""
    return [*op.operands, *(kind._replace(requires_grad=False) for kind in op.results)]


def _trace(op: Signature, kinds: list[TensorType], device: torch.device, symbolic: bool) -> tuple[Program, list[int]]:
    """The graph gives the results, and the gradients of the operands with the numbers that are returned beside it."""
    reached: list[int] = []

    def both_passes(tensors: list[Tensor], *floats: object, function: object) -> list[Tensor]:
        args, kwargs = _with_floats(op, floats).arguments(xs := tensors[: len(op.operands)])
        context = torch.autograd.function.FunctionCtx
        with mock.patch.object(
            context, "set_materialize_grads", autospec=True, side_effect=context.set_materialize_grads
        ) as materializes:
            made = _torch.tree_leaves(op.target(*args, **kwargs))
        if materializes.called and sum(x.requires_grad for x in made) > 1:
            raise GraphBreak("Its backward may do something else when one of the gradients is None.")
        pairs = [(x, grad) for x, grad in zip(made, tensors[len(xs) :], strict=True) if x.requires_grad]
        wanted = [number for number, flows in enumerate(op.flows) if flows and pairs]
        ends, upstream = ([pair[side] for pair in pairs] for side in (0, 1))
        grads = torch.autograd.grad(ends, [xs[at] for at in wanted], upstream, allow_unused=True) if wanted else ()
        reached.extend(at for at, grad in zip(wanted, grads, strict=True) if grad is not None)
        return [x.clone() for x in (*made, *grads) if x is not None]

    def inline(inner: _torch.OpOverload) -> Any:
        has_rule = entry_for(inner) is not None and not is_derived(inner)
        return None if has_rule or inner.is_view or inner in REWRITES else _torch.python_code_of(inner, device.type)

    tensors = [torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad) for x in kinds]
    uses = {f"args[{at}]": Use.NUMBER for at, _ in enumerate(_floats(op), 1)}
    call = Call([tensors, *_floats(op)], {"function": getattr(op.target, "function", None)}, Varying(uses))
    symbols = Symbols(call.numbers, {at: at for at, x in enumerate(call.numbers) if can_vary(x)}) if symbolic else None
    setting = Setting(torch.nn.Module(), device, keeps_whole, symbols=symbols, differentiates=True, inline=inline)
    with _torch.symbolic_composites():
        program = capture(setting.root, both_passes, call, setting)
    normalize(program.graph, setting)
    if symbols:
        symbols.lower(program.graph)
        symbols.close()
    return program, reached


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """A new shape asks for the rule in the middle of a step."""
    with (
        _torch.no_dispatch_modes(),
        _torch.outside_transforms(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
        if _torch.saved_tensor_hooks()
        else contextlib.nullcontext(),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _prove(op: Signature, device: torch.device) -> _Proof | None:
    """None if the code cannot be traced, as when it reads its tensors' values or calls a kernel of its own."""
    try:
        with _undisturbed(device):
            program, reached = _trace(op, _inputs(op), device, symbolic=True)
            assert program.symbols
            if program.written or program.has_edits or program.guards:
                return None
            inputs = [symbolic_type(x) for x in program.graph.find_nodes(op="placeholder")][: len(_inputs(op))]
            sizes = {
                x.expression for x in formulas_in(inputs) if x.expression.is_Symbol
            } - program.symbols.constrained()
            proven = [x for x in sorted(sizes, key=str) if _splits(op, program, reached, x)]
            proven = [x for x in proven if _holds_for_one_entry(op, program, x, device)]
    except Exception:
        return None
    names = {symbol: f"d{number}" for number, symbol in enumerate(proven)}
    terms = [[names.get(getattr(size, "expression", None), "_") for size in kind.shape] for kind in inputs]
    forward = ancestors(outputs_of(program.graph)[: len(op.results)])
    products = [x for x in sorted(forward) if is_operator(x) and _kind(x) == "matmul"]
    text = line(terms[: len(op.operands)], terms[len(op.operands) :]) if proven else None
    return _Proof(program.symbols, text, [Signature.of(x, symbolic=True) for x in products], program.state)


class KeepsZeros(NamedTuple):
    """A proof that zeros as an operator's results' gradients give zeros as its operands'."""

    state: Reads  # what it has read
    is_linear: bool  # the backward pass is that too


def keeps_zeros(op: Signature, device: torch.device) -> KeepsZeros | None:
    if getattr(op.target, "holds_objects", False):
        return None
    try:
        with _undisturbed(device):
            program, _ = _trace(op, _inputs(op), device, symbolic=False)
    except Exception:
        return None
    zeros = set(program.graph.find_nodes(op="placeholder")[len(op.operands) : len(_inputs(op))])
    from_gradients, is_linear = set(zeros), True
    for node in filter(is_operator, program.graph.nodes):
        if gives_zeros := _gives_zeros(node, [x in zeros for x in operands(node)]):
            zeros.update(filter(None, results(node)))
        if varying := {at for at, x in enumerate(operands(node)) if x in from_gradients}:
            from_gradients.update(filter(None, results(node)))
            is_linear &= gives_zeros and _is_linear_in(node, varying)
    is_proved = zeros.issuperset(outputs_of(program.graph)[len(op.results) : program.num_results])
    return KeepsZeros(program.state, is_linear) if is_proved and not program.guards else None


def _is_linear_in(node: Node, varying: set[int]) -> bool:
    """For an operator that gives zeros where these operands are zero. A cast to 8 bits counts as no mere rounding."""
    name, kinds = operator_name(node), result_types(node)
    if not all(kind.is_floating and kind.dtype.itemsize > 1 for kind in kinds):
        return False
    if name in ("where", "masked_fill"):  # their conditions are no floats
        return True
    groups = [group for factors in factors_of(Signature.of(node))[:1] for group in factors.rule.linear]
    return any(varying <= {*group} for group in groups) or (varying == {0} and _passes_on_gradient(name))


def _passes_on_gradient(name: str) -> bool:
    return name in ("_to_copy", "clone", "reshape", "expand", "detach") or name.endswith(
        ("_backward", "_backward_data")
    )


def _gives_zeros(node: Node, are_zero: list[bool]) -> bool:
    name, numbers = operator_name(node), [x for x in node.args[1:] if isinstance(x, int | float)]
    if name in ("full", "zeros", "zeros_like"):
        return not any(numbers)
    if name in ("where", "masked_fill"):
        return all(are_zero[1:] if name == "where" else are_zero[::2]) and not any(numbers)
    if _passes_on_gradient(name):
        return are_zero[0]
    groups = [group for factors in factors_of(Signature.of(node))[:1] for group in factors.rule.linear]
    return any(all(are_zero[at] for at in group) for group in groups)


def _kind(node: Node) -> str:
    return next((factors.rule.kind for factors in factors_of(Signature.of(node))), "")


def _is(size: Any, symbol: Any) -> bool:
    return size.expression == symbol


def _has(nest: object, symbol: object) -> bool:
    return any(symbol in x.expression.free_symbols for x in formulas_in(nest))


def _dims_with(kind: TensorType, symbol: object) -> list[int]:
    return [dim for dim, size in enumerate(kind.shape) if _has(size, symbol)]


def _splits(op: Signature, program: Program, reached: list[int], symbol: object) -> bool:
    """Whether ranks that run the code on shards of this size get their parts of the results and of the gradients."""
    placements: dict[Node, Placement] = {}
    inputs = program.graph.find_nodes(op="placeholder")
    for node in inputs:
        dims = _dims_with(kind := symbolic_type(node), symbol)
        if len(dims) > 1 or not all(_is(kind.shape[dim], symbol) for dim in dims):
            return False
        placements[node] = Split(dims[0]) if dims else REPLICATED
    for node in filter(is_operator, program.graph.nodes):
        if (choice := _choice(node, tuple(placements[x] for x in operands(node)), symbol)) is None:
            return False
        placements.update((value, each) for value, each in zip(results(node), choice, strict=True) if value)
    # What lacks the dimension has to be a partial sum.
    like = [*inputs[len(op.operands) :][: len(op.results)], *(inputs[number] for number in reached)]
    wanted = [PARTIAL if placements[x] == REPLICATED else placements[x] for x in like]
    return [placements[x] for x in outputs_of(program.graph)[: len(like)]] == wanted


def _choice(node: Node, given: tuple[Placement, ...], symbol: object) -> tuple[Placement, ...] | None:
    """The placements of the results, if the very same call on the shards gives each rank its part."""
    op, symbolic = Signature.of(node), Signature.of(node, symbolic=True)
    shape_at = _SHAPE_ARGUMENTS.get(op.target)
    if _has(([x for at, x in enumerate(symbolic.args) if at != shape_at], symbolic.kwargs), symbol):
        return None
    if set(given) <= {REPLICATED} and not _has(symbolic.results, symbol):
        return None if "random" in node.meta else (REPLICATED,) * len(op.results)  # each rank would draw its own
    readings = factors_of(op)
    choices: list[Choice] = unsplit_choices(op, readings)[1:]
    made = [
        Split(dim) for kind in symbolic.results[:1] for dim in _dims_with(kind, symbol) if _is(kind.shape[dim], symbol)
    ]
    for number, factors in enumerate(readings):
        rule, ends = (
            factors.rule,
            [*zip(factors.operands, given, strict=True), *((factors.results[0], x) for x in made)],
        )
        for split in filter(None, (factor_split(term, factors, number, x) for term, x in ends if isinstance(x, Split))):
            needs_other_call = split.factor in {*rule.ranged, *factors.mixing} or (
                rule.local and factors.is_summed(split.factor)
            )
            choices += [] if needs_other_call else [split_choice(op, factors, split)]
    for choice in choices:
        dims = [[x.dim] if isinstance(x, Split) else [] for x in choice.results]
        fits = tuple(REPLICATED if x == VARYING else x for x in choice.operands) == given
        if fits and dims == [_dims_with(kind, symbol) for kind in symbolic.results]:
            return choice.results
    return None


def _holds_for_one_entry(op: Signature, program: Program, symbol: object, device: torch.device) -> bool:
    """A symbol stands for 2 or more, and code such as `squeeze()` treats a shard of one entry differently."""
    assert program.symbols
    one = Sizes(program.symbols.planned.symbols | {str(symbol): 1})
    kinds = [one.fill(symbolic_type(x)) for x in program.graph.find_nodes(op="placeholder")][: len(_inputs(op))]
    try:
        other, _ = _trace(op, kinds, device, symbolic=False)
    except Exception:
        return False

    def outline(graph: Graph) -> list[Any]:
        moving = (
            x for x in graph.nodes if is_operator(x) and _kind(x) != "view" and x.target is not aten.clone.default
        )
        calls = [one.fill(Signature.of(x, symbolic=True)) for x in moving]
        return [
            (map_nest(x[:3], float, "{:.10g}".format), [kind.shape for kind in x.operands + x.results]) for x in calls
        ]

    ends = ([one.fill(symbolic_type(x)).shape for x in outputs_of(each.graph)] for each in (program, other))
    return outline(program.graph) == outline(other.graph) and next(ends) == next(ends)
