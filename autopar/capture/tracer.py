"""Records the operators that a model runs on fake tensors.

The tracer sits below autograd and autocast. So it sees `linear` and attention whole, and casts as operators. Grad mode
becomes `detach` nodes and writes become new values, which leaves a graph that depends on no ambient state.

Where `forward` takes derivatives itself, autograd runs above the tracer. The operators of its backward formulas then
become a part of the graph like any others.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar._torch import FakeTensor, OpOverload, TorchDispatchMode, tree_map_only
from autopar.capture.aliases import RESHAPES, Slot, View
from autopar.capture.arguments.structure import template, tensors_in
from autopar.capture.builder import SLOT, GraphBuilder, Setting, plain_copy
from autopar.capture.operators import data_shapes, kernels
from autopar.capture.operators.autocast import cast_floats, casts_its_result, dtype_from_inner_casts, is_tried
from autopar.capture.operators.counts import ExpertLoops
from autopar.capture.operators.rewrites import SPELLINGS, WRITTEN_VALUES
from autopar.capture.python_state.recorder import UncheckableState
from autopar.ir.graph import emit_result, type_of
from autopar.util.scopes import temporarily

aten = torch.ops.aten
_DETACHED = "_autopar_detached"
# With symbolic sizes, an entry in the fake tensors' cache costs as much as its operator. Only a long graph repays that.
_NODES_BEFORE_CACHING = 400


def _is_random(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = dict(zip(_torch.argument_names(op), args, strict=False)) | kwargs
    return given.get("dropout_p", 0) != 0 if "dropout_p" in _torch.argument_names(op) else given.get("dropout") != 0


class Tracer(GraphBuilder, TorchDispatchMode):
    """The dispatch mode that appends each operator to `graph`."""

    def __init__(self, setting: Setting) -> None:
        TorchDispatchMode.__init__(self)
        GraphBuilder.__init__(self, setting)
        is_plain = setting.follows_counts and not setting.differentiates
        self.expert_loops = ExpertLoops(self) if is_plain else None
        self._inner_casts: dict[object, torch.dtype | None] = {}
        self._is_nested = False  # within the handling of another operator

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, object] | None = None
    ) -> Any:
        trace = sys.gettrace()
        sys.settrace(None)  # it follows the model's code, and would only slow torch's
        try:
            return self._on_operator(op, types, args, kwargs or {})
        finally:
            sys.settrace(trace)

    def _on_operator(self, op: OpOverload, types: Sequence[type], args: Any, kwargs: dict[str, Any]) -> object:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if "c10d" in op.namespace:  # ranks may capture at different times
            raise self.error("runs a collective of its own")
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._literal(args[0])
        if any(hasattr(cls, "__tensor_flatten__") and not issubclass(cls, DTensor) for cls in types):
            raise self.error(f"calls {op} on a tensor that is made of others, as a quantized one is")
        self.fake_mode.cache_enabled = not self.symbols or len(self.graph.nodes) > _NODES_BEFORE_CACHING
        fake_args, fake_kwargs = tree_map_only(Tensor, self.fake, (args, kwargs))
        written = _torch.written_arguments(op, fake_args, fake_kwargs)
        if self.inside_function is not None:
            self.inside_function.append((op, tensors_in((fake_args, fake_kwargs)), written))
            return op(*fake_args, **fake_kwargs)
        if kwargs.get("generator") is not None:
            raise self.error("draws from a torch.Generator of its own", UncheckableState)
        if self.sparse and any(id(x) in self.sparse for x in tensors_in((fake_args, fake_kwargs))):
            raise self.error(f"calls {op} on a sparse tensor")
        if self.differentiates and not self._is_nested:
            if op is aten.detach.default and not self.detaches:
                self.bind(result := op(*fake_args), self.slot(fake_args[0]))
                setattr(result, _DETACHED, True)
                return result
            as_seen = functools.partial(self._as_autograd_sees, written)
            fake_args, fake_kwargs = tree_map_only(Tensor, as_seen, (fake_args, fake_kwargs))
        with temporarily(self, "_is_nested", True):
            result = self._dispatch(op, fake_args, fake_kwargs, written)
        return args[0] if written and args and result is fake_args[0] else result

    def _as_autograd_sees(self, written: list[Tensor], x: Tensor) -> Tensor:
        """torch detaches a tensor to save it, and later gives it its history back. Otherwise it means the detach."""
        is_cut = hasattr(x, _DETACHED) and not x.requires_grad and not any(x is each for each in written)
        return self._view(aten.detach.default, (x,), {}) if is_cut else x

    def _dtype_under_autocast(
        self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object]
    ) -> torch.dtype | None:
        """For an operator whose parts are not recorded, so that autocast's casts among them would be lost."""
        if not self.autocast or not (op in SPELLINGS or op in kernels.KERNELS or self.keep(op) or is_tried(op)):
            return None
        key = op, torch.get_autocast_dtype(self.autocast), *(x.dtype for x in tensors_in((args, kwargs)))
        if key not in self._inner_casts:
            self._inner_casts[key] = dtype_from_inner_casts(op, args, kwargs, self.device)
        return self._inner_casts[key]

    def _dispatch(
        self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object], written: list[Tensor]
    ) -> Any:
        if (dtype := None if written else self._dtype_under_autocast(op, args, kwargs)) is None:
            return self._record_operator(op, args, kwargs, written)
        if casts_its_result(op):
            with temporarily(self, "autocast", None):
                result = self._record_operator(op, args, kwargs, written)
            with self:
                return cast_floats(result, dtype)
        with self:
            args, kwargs = cast_floats((args, kwargs), dtype)
        return self._record_operator(op, args, kwargs, written)

    def _record_operator(self, op: OpOverload, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> object:
        with self:
            if op in SPELLINGS and (result := SPELLINGS[op](*args, **kwargs)) is not NotImplemented:
                return result
            if op in kernels.KERNELS and (result := kernels.KERNELS[op](self, *args, **kwargs)) is not NotImplemented:
                return result
            if not self.keep(op) and _torch.is_composite(op):
                return _torch.run_composite(op, args, kwargs, self.autocast)
            if self.inline and (code := self.inline(op)) and (result := code(*args, **kwargs)) is not NotImplemented:
                return result
        if torch.Tag.inplace_view in op.tags:
            return self._reshape_in_place(op, args, kwargs)
        if written:
            return self._write(op, args, kwargs, written)
        if op.is_view:
            return self._view(op, args, kwargs)
        try:
            with _torch.symbolic_dispatch() if self.symbols else contextlib.nullcontext():
                result = _torch.run_on_fakes(op, args, kwargs)
        except _torch.DataDependentOutputException:
            if op is _torch.ITEM:
                return self.read_data(self.read(args[0]), Tensor.item)
            real_args, real_kwargs = tree_map_only(Tensor, self.value, (args, kwargs))
            with _torch.real_tensors():
                return op(*real_args, **real_kwargs)
        except _torch.DynamicOutputShapeException:
            return data_shapes.record(self, op, args, kwargs)
        except _torch.UnsupportedOperatorException as error:
            what = f"calls {op}, which cannot give its result's shape. See torch.library.register_fake"
            raise self.error(what) from error
        if result is None:
            self.assertions.append(self.record(op, args, kwargs, (), False))
        elif any(x.layout is not torch.strided for x in tensors_in(result)):
            raise self.error(f"makes a sparse tensor with {op}")
        elif tensors_in(result):
            # A fake kernel may hand back an operand, where the real one makes a copy.
            result = tree_map_only(Tensor, lambda x: x.clone() if hasattr(x, SLOT) else x, result)
            if isinstance(result, Tensor) or all(isinstance(x, Tensor) for x in result):
                self.bind_results(result, self.record(op, args, kwargs, result, _is_random(op, args, kwargs)))
            else:
                name, random = op.overloadpacket.__name__, _is_random(op, args, kwargs)
                self.record_closure(op, name, args, kwargs, result, random).target.function = op  # type: ignore[union-attr]
        return result

    def _literal(self, real: Tensor) -> Tensor:
        """`torch.tensor(...)` makes a new tensor on every call, which the model may then write to."""
        if self.inside_function is not None:
            return aten.lift_fresh.default(real)
        source = self.fake(plain_copy(real))
        result = aten.lift_fresh.default(real)
        self.bind(result, Slot(self.record(aten.clone.default, (source,), {}, result, False)))
        return result

    def _view(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        base = self.slot(args[0])
        result = op(*args, **kwargs)
        if result is args[0]:
            return result
        if op is aten.as_strided.default and not (args[0].is_contiguous() and args[0].storage_offset() == 0):
            raise self.error("calls as_strided on a tensor that is not contiguous, whose strides a plan may change")
        kind = type_of(base.read(self.emit))
        if kind.requires_grad and not torch.is_grad_enabled():
            detached = View(aten.detach.default, (), {}, kind)
            base = Slot(self.emit(self._no_grad, (base.node,), {}, kind), base, detached)
        # torch detaches a new tensor only while something else refers to it, which differs between the ranks.
        is_idle = op is aten.detach.default and self._no_grad is op and not kind.requires_grad
        node = base.node if is_idle else self.emit(op, (base.node, *args[1:]), kwargs, result)
        for index, fake in [(None, result)] if isinstance(result, Tensor) else enumerate(result):
            view = View(op, tuple(args[1:]), kwargs, node.meta["type"], index)
            self.bind(fake, Slot(node if index is None else emit_result(node, index), base, view))
        return result

    def _reshape_in_place(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
        functional = _torch.out_of_place(op)
        functional = aten.transpose.int if op is aten.transpose_.default else functional
        if functional is None or not functional.is_view or any(args[0] is source for source in self.sources.values()):
            raise self.error(f"changes a tensor's shape or storage in place with {op}")
        slot = self.slot(self._view(functional, args, kwargs))
        if op is not aten.detach_.default:
            op(*args, **kwargs)
        setattr(args[0], SLOT, slot)
        return args[0]

    def _write(self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object], written: list[Tensor]) -> Any:
        shapes = [x.shape for x in written]
        result = op(*args, **kwargs)
        if shapes != [x.shape for x in written]:
            raise self.error(f"resizes a tensor through the out= argument of {op}")
        functional = WRITTEN_VALUES.get(op) or _torch.out_of_place(op)
        random = _is_random(op, args, kwargs)
        if functional is not None and len(written) == 1 and not random:
            with self:
                values = [functional(*args, **kwargs).to(written[0].dtype)]
                if op in WRITTEN_VALUES and self._is_all_of_a_trained_tensor(written[0]):  # it gets zeros, and not None
                    values = [torch.where(values[0].new_ones((), dtype=torch.bool), values[0], written[0])]
        else:
            leaves = tensors_in((args, kwargs))
            positions = [next(i for i, leaf in enumerate(leaves) if leaf is x) for x in written]
            values = [torch.empty_like(x) for x in written]
            extra = [x for x in tensors_in(result) if not hasattr(x, SLOT)]
            name = op.overloadpacket.__name__
            self.record_closure(_on_copies(op, positions), name, args, kwargs, values + extra, random)
        for tensor, value in zip(written, values, strict=True):
            slot, node = self.slot(tensor), self.read(value)
            slot.read(self.emit)
            slot.write(node if torch.is_grad_enabled() else slot.keeping_history(node, self.emit), self.emit)
        return result

    def _is_all_of_a_trained_tensor(self, x: Tensor) -> bool:
        slot = self.slot(x)
        while (
            slot.base
            and slot.view
            and slot.view.op in (*RESHAPES, aten.t.default, aten.transpose.int, aten.permute.default)
        ):
            slot = slot.base
        return slot.base is None and torch.is_grad_enabled() and type_of(slot.node).requires_grad


def _on_copies(op: OpOverload, positions: list[int]) -> Callable[..., list[Tensor]]:
    """`op` as a function that returns the operands it would write to, and then its other results."""

    def run(*args: object, **kwargs: object) -> list[Tensor]:
        leaves = [x.clone() if i in positions else x for i, x in enumerate(tensors_in((args, kwargs)))]
        args, kwargs = template((args, kwargs))(leaves)
        results = tensors_in(op(*args, **kwargs))
        return [leaves[i] for i in positions] + [x for x in results if not any(x is leaf for leaf in leaves)]

    return run
