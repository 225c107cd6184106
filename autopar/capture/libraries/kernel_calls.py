"""Records a custom function whose kernels need real memory, as Triton's do, as one node that the ranks can split.

That is for the libraries in `_PACKAGES`, whose functions take their rows first, and for a function that has been given
a rule. A trial on a few real rows (`trials.py`) gives its results' types, and for those libraries its rule:

    LigerRMSNormFunction(x, weight)   ->   d0 d1 _, _ -> d0 d1 _

Any other such function runs in Python, since a guess at its rows could make its kernels read past a tensor's end.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.capture.arguments.structure import template, tensors_in
from autopar.capture.builder import pinned
from autopar.capture.libraries import hub
from autopar.capture.libraries.trials import Axis, Join, Operand, Trial, TrialResult, count_of, in_order
from autopar.capture.python_state.reads import is_atom
from autopar.capture.symbols import SYMBOLIC
from autopar.capture.tracer import Tracer
from autopar.errors import AutoparError
from autopar.ir.graph import ancestors, role_of, type_of

_PACKAGES = ("liger_kernel", "fla", "causal_conv1d", "mamba_ssm", "flash_attn", "flash_attn_interface")
_MOST_ROWS, _MOST_TOKENS = 5, 257  # in a trial. The latter is more than a chunk or a block of any of their kernels.
_TOO_FAINT = ("use_l2warp",)  # these arguments add a term that depends on the count of rows, and is lost in rounding
_OUTCOMES: dict[object, TrialResult] = {}


def is_from_library(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    return package in _PACKAGES or any(package == each.__name__ for each in hub.loaded_modules(_PACKAGES))


def _is_same(a: Any, b: Any) -> bool:
    """For two sizes. It puts no condition on the graph."""
    return repr(a) == repr(b)


def _hint(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else _torch.present_value(size)


def _found_by_size(shapes: Mapping[int, Sequence[Any]], dim: int) -> Axis | None:
    """The dimension that is as long as the first operand's `dim`, if each operand has exactly one behind its rows.

    Right behind the rows there may be heads, of which an operand with as many dimensions can have another number.
    """
    axis, first = {}, shapes[0]
    for at, shape in shapes.items():
        dims = [each for each in range(1, len(shape)) if _is_same(shape[each], first[dim])]
        if len(dims) == 1:
            axis[at] = dims[0]
        elif dims or dim > 1 or len(shape) < len(first):
            return None
    return axis


def _splittable(outcome: TrialResult, needs_rows: bool) -> list[int]:
    """The numbers of the axes that may be split, also together. With `needs_rows`, only beside the first."""
    numbers = [number for number, joins in enumerate(outcome.joins) if joins is not None]
    if not numbers or (needs_rows and numbers[0] != 0):
        return []
    joins = outcome.joins[numbers[0]] or ()
    return numbers[:1] if Join.MEAN in joins else [number for number in numbers if outcome.joins[number] == joins]


class LibraryCall:
    """One call of such a function, on the tracer's fake tensors."""

    def __init__(self, tracer: Tracer, cls: Any, args: object, kwargs: dict[str, Any]) -> None:
        self._tracer, self._cls = tracer, cls
        args, kwargs = _torch.tree_map_only(SYMBOLIC, pinned, (args, kwargs))
        self._tensors, self._arguments = tensors_in((args, kwargs)), template((args, kwargs))
        self._constants = [x for x in _torch.tree_leaves((args, kwargs)) if not isinstance(x, Tensor)]
        takes_context = cls.setup_context is torch.autograd.Function.setup_context
        bound = inspect.signature(cls.forward).bind(*[None] * takes_context, *args, **kwargs)
        bound.apply_defaults()
        self._named = bound.arguments
        # Weights have no rows, whatever their sizes.
        self._activations = [at for at, x in enumerate(self._tensors) if x.ndim and not self._is_weight(x)]
        self._autocast = torch.get_autocast_dtype(tracer.device.type), torch.is_autocast_enabled(tracer.device.type)
        self._call = functools.partial(_call, cls, self._arguments, self._autocast, tracer.device.type)

    def _is_weight(self, x: Tensor) -> bool:
        """It looks only a few operators back, as far as a cast, a view or a concatenation of weights."""
        node = self._tracer.read(x)
        budget = iter(range(32))
        near = ancestors([node], lambda _: next(budget, None) is not None)
        is_complete = all(near.issuperset(each.all_input_nodes) for each in near)
        return is_complete and {role_of(each) for each in near if each.op == "placeholder"} == {"parameter"}

    def _refusal(self, reason: str) -> Exception:
        return self._tracer.error(f"launches kernels of its own in {self._cls.__name__}, {reason}")

    def _axes(self) -> list[Axis]:
        """Rows come first, and an activation may have one row for all. Then come the dimensions that may be tokens."""
        if self._activations[:1] != [0]:
            return []
        shapes = {at: self._tensors[at].shape for at in self._activations}
        first = shapes[0]
        axes: list[Axis] = [{at: 0 for at, x in shapes.items() if _is_same(x[0], first[0]) or _is_same(x[0], 1)}]
        for dim in range(1, len(first) - 1):
            if all(len(x) == len(first) and _is_same(x[: dim + 1], first[: dim + 1]) for x in shapes.values()):
                axes.append(dict.fromkeys(shapes, dim))
            elif len(axes) == 1 and (axis := _found_by_size(shapes, dim)):
                axes.append(axis)
        return [axis for axis in axes if _hint(first[axis[0]]) > 1]

    def _trial_operands(self, axes: Sequence[Axis]) -> list[Operand]:
        operands = []
        for at, x in enumerate(self._tensors):
            limits = {axis[at]: _MOST_TOKENS if axis[0] else _MOST_ROWS for axis in axes if at in axis}
            shape = [min(_hint(size), limits[dim]) if dim in limits else int(size) for dim, size in enumerate(x.shape)]
            is_integer = not x.is_floating_point()
            if x.device != self._tracer.device or (is_integer and x.ndim and not limits):
                raise self._refusal("with a tensor on the host, or of integers that are not one for each row")
            needs_gradient = torch.is_grad_enabled() and type_of(self._tracer.read(x)).requires_grad
            ignore_index = self._named.get("ignore_index") if is_integer else None
            operands.append(Operand(tuple(shape), x.dtype, needs_gradient, _torch.memory_order(x), ignore_index))
        return operands

    def _outcome(self, operands: Sequence[Operand], axes: Sequence[Axis], expanded: Sequence[int]) -> TrialResult:
        device = self._tracer.device
        key = self._cls, repr((self._arguments(operands), axes, self._autocast, device))
        if key not in _OUTCOMES:
            with _torch.real_step(device.type, *self._autocast):
                _OUTCOMES[key] = Trial(self._call, operands, expanded, device).run(axes)
        return _OUTCOMES[key]

    def record(self, has_rule: bool) -> Any:
        """With `has_rule`, the user's rule applies, and is written for the function's own operands and results."""
        if not all(map(is_atom, self._constants)):
            raise self._refusal("with an argument that is neither a tensor nor a plain value")
        tracer, tensors, axes = self._tracer, [*self._tensors], self._axes()
        operands = self._trial_operands(axes)
        expanded = [at for at, dim in axes[0].items() if operands[at].shape[dim] == 1] if axes else []
        outcome = self._outcome(operands, axes, expanded)
        if None in outcome.result_dims or (outcome.written and has_rule):
            raise self._refusal("and overwrites an argument, or gives a result whose size follows no argument's")
        may_split = not (has_rule or outcome.draws or any(map(self._named.get, _TOO_FAINT)))
        split = _splittable(outcome, needs_rows=bool(expanded)) if may_split else []
        for at in expanded if split else ():
            tensors[at] = tensors[at].expand(tensors[0].shape[0], *tensors[at].shape[1:])

        kernel = _Kernel(self._cls.__name__, self._call, operands, axes, outcome, split)
        blanks = [tracer.blank(shape, tensors[0], dtype) for shape, dtype in kernel.result_types(tensors)]
        node = tracer.record_closure(kernel, self._cls.__name__, tensors, {}, blanks, outcome.draws)
        dims = [outcome.result_dims[number] for number in split]
        rule = _rule(tensors, blanks, [axes[number] for number in split], dims) if split else None
        vars(node.target).update(function=self._cls, holds_objects=True, rule=rule, constants=repr(self._constants))
        if has_rule:
            vars(node.target).update(arguments=self._arguments)
        results = [*blanks]
        for at in kernel.means:
            results[at] = (blanks[at] / kernel.count(at, tensors)).to(outcome.results[at].dtype)
        return self._hand_back(results, outcome)

    def _hand_back(self, results: Sequence[Tensor], outcome: TrialResult) -> object:
        """The function's return value. The arguments that it overwrites get their new values."""
        tracer, num_own = self._tracer, len(results) - len(outcome.written)
        for at, new in zip(outcome.written, results[num_own:], strict=True):
            slot = tracer.slot(self._tensors[at])
            slot.read(tracer.emit)
            slot.write(slot.keeping_history(tracer.read(new), tracer.emit), tracer.emit)
        pairs = zip(results[:num_own], outcome.results, strict=False)
        return outcome.rebuild([x if like.requires_grad else x.detach() for x, like in pairs])


def _call(cls: Any, arguments: Callable[..., Any], autocast: Any, device_type: str, *tensors: Tensor) -> Any:
    args, kwargs = arguments(tensors)
    with torch.autocast(device_type, *autocast):
        return cls.apply(*args, **kwargs)


def _rule(
    operands: Sequence[Tensor], results: Sequence[Tensor], axes: Sequence[Axis], result_dims: Sequence[Any]
) -> str:
    terms = [["_"] * x.ndim for x in (*operands, *results)]
    for axis, dims in zip(axes, result_dims, strict=True):
        for at, dim in (*axis.items(), *enumerate(dims, len(operands))):
            if dim is not None:
                terms[at][dim] = f"d{axis[0]}"
    sides = terms[: len(operands)], terms[len(operands) :]
    return " -> ".join(", ".join(map(" ".join, side)) for side in sides)


class _Kernel:
    """What a rank runs. The graph may share tensors that eager code would not, so the kernels overwrite only copies.

    A result that is a mean over the axes in `split` is multiplied by its count, which makes it a partial sum.
    """

    def __init__(
        self,
        name: str,
        call: Callable[..., Any],
        operands: Sequence[Operand],
        axes: Sequence[Axis],
        outcome: TrialResult,
        split: Sequence[int],
    ) -> None:
        self._name, self._call, self._operands, self._axes, self._outcome = name, call, operands, axes, outcome
        self._split = split
        joins = outcome.joins[split[0]] if split else None
        self.means = {at: join for at, join in enumerate(joins or ()) if join and join is not Join.SUM}

    def count(self, result: int, operands: Sequence[Tensor]) -> Tensor:
        return count_of(self.means[result], operands, self._operands, self._axes[self._split[0]])

    def result_types(self, operands: Sequence[Tensor]) -> list[tuple[list[Any], torch.dtype]]:
        types = []
        for at, like in enumerate(self._outcome.results):
            pairs = zip(self._outcome.result_dims, self._axes, strict=True)
            sizes = {dims[at]: operands[0].shape[axis[0]] for dims, axis in pairs if dims}
            dtype = _wide(like.dtype) if at in self.means else like.dtype
            types.append(([sizes.get(dim, size) for dim, size in enumerate(like.shape)], dtype))
        return types

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        outcome = self._outcome
        pairs = enumerate(zip(operands, self._operands, strict=True))
        given = [in_order(x, like.order, copies=at in outcome.clobbered) for at, (x, like) in pairs]
        results = tensors_in(self._call(*given))
        for x in results if outcome.clobbers_gradients else ():
            if x.requires_grad:
                x.register_hook(lambda grad: grad if grad is None else grad.clone())
        results += [given[at].detach() for at in outcome.written]
        for at in self.means:
            count = self.count(at, operands)
            results[at] = torch.where(count > 0, results[at].to(_wide(results[at].dtype)) * count, 0)
        if [([*x.shape], x.dtype) for x in results] != self.result_types(operands):
            raise AutoparError(
                f"{self._name} gives results of other sizes than a trial on fewer rows has suggested. Wrap it in a "
                'torch.library.custom_op with register_fake, or pass batch="local".'
            )
        return results


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
