"""Records the operators that a model runs on fake tensors.

The tracer sits below autograd and autocast. So it sees `linear` and attention whole, and casts as operators. Grad mode
becomes `detach` nodes and writes become new values, which leaves a graph that depends on no ambient state.

Where `forward` takes derivatives itself, autograd runs above the tracer. The operators of its backward formulas then
become a part of the graph like any others.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from autopar import _torch
from autopar._torch import FakeTensor, OpOverload, TorchDispatchMode, tree_leaves, tree_map_only
from autopar.capture import data_shapes, kernels
from autopar.capture.aliases import Slot, View
from autopar.capture.autocast import cast_floats, casts_its_result, dtype_from_inner_casts, is_tried
from autopar.capture.counts import ExpertLoops
from autopar.capture.guards import Guard, Values
from autopar.capture.held import own_parameters
from autopar.capture.rewrites import SPELLINGS, WRITTEN_VALUES
from autopar.capture.structure import template, tensors_in
from autopar.capture.symbols import SYMBOLIC, Symbols
from autopar.errors import CaptureError, GraphBreak
from autopar.ir.graph import TensorType, ancestors, emit, emit_result, named, type_of
from autopar.runtime.kernels.ops import without_history
from autopar.runtime.params.replaced import current
from autopar.util.frames import is_framework
from autopar.util.scopes import temporarily

aten = torch.ops.aten
SLOT, _DETACHED = "_autopar_slot", "_autopar_detached"
MAX_OPERATORS = 200_000


def _is_random(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = dict(zip(_torch.argument_names(op), args, strict=False)) | kwargs
    return given.get("dropout_p", 0) != 0 if "dropout_p" in _torch.argument_names(op) else given.get("dropout") != 0


class Setting(NamedTuple):
    """What a capture needs besides the module and the call."""

    root: torch.nn.Module  # parameters and modules are named by their paths in it
    device: torch.device
    keep: Callable[[object], bool]  # whether a composite operator or a custom function has a rule, and stays whole
    seed: int = 0
    symbols: Symbols | None = None
    reads_parameters: bool = False  # for `make_plan`: follow Python code that depends on plain parameters' values
    value_of: Callable[[Tensor], Tensor] = lambda tensor: tensor  # computes a tensor that was built lazily
    differentiates: bool = False  # autograd runs on the fake tensors, for a `forward` that takes derivatives itself
    # Gives the code to trace in place of an operator, if any. With it, custom functions are traced through as well.
    inline: Callable[[OpOverload], Callable[..., Any] | None] | None = None
    follows_counts: bool = True  # a loop over experts may be captured without the lengths of its pieces
    forward_mode: bool = False  # the graph will run under forward-mode AD, which `no_grad` does not stop
    agree: Callable[[Tensor], Tensor] | None = None  # gives the first rank's, of a tensor that may differ by rounding
    copies_blocks: bool = True  # of equal blocks, only one is traced


class Tracer(TorchDispatchMode):
    """The dispatch mode that appends each operator to `graph`."""

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.graph, self.symbols = Graph(), setting.symbols
        self.fake_mode = _torch.fake_mode(self.symbols.env if self.symbols else None)
        self.device = setting.device
        self.values = Values(setting.seed, self.symbols, reads_parameters=setting.reads_parameters, agree=setting.agree)
        self.breaks: list[dict[str, Any]] = []  # where values that depend on parameters were read
        self.guards: list[Guard] = []
        self.assertions: list[Node] = []
        self.sources: dict[Node, FakeTensor] = {}
        self.made: list[weakref.ref[Tensor]] = []
        self.autocast: str | None = None
        self.region: object | None = None
        self.inside_function: list[tuple[OpOverload, list[Tensor], list[Tensor]]] | None = None  # operands, written
        self.differentiates, self.detaches = setting.differentiates, False  # the latter within the model's own `detach`
        self.sparse: dict[int, Tensor] = {}  # the dense fakes that stand for sparse tensors, by id
        self.keep = setting.keep
        self._value_of = setting.value_of
        self._no_grad = without_history if setting.forward_mode else aten.detach.default
        self.inline = setting.inline
        is_plain = setting.follows_counts and not setting.differentiates
        self.expert_loops = ExpertLoops(self) if is_plain else None
        self._inner_casts: dict[Any, torch.dtype | None] = {}
        self._is_nested = False  # within the handling of another operator
        self._fakes: dict[int, FakeTensor] = {}
        self._reals: dict[int, Tensor] = {}
        self.parameter_names = {id(parameter): name for name, parameter in own_parameters(setting.root).items()}
        self.holds_objects = False  # whether a node will use the model's Python objects when it runs
        self.paths = {id(module): path for path, module in setting.root.named_modules()}
        self._buffers = set(map(id, setting.root.buffers()))
        self.regions = itertools.count()
        self.num_random = self.num_copied_blocks = 0
        self._placeholders: dict[int, Node] = {}

    def add_source(self, real: Tensor, role: str, name: str, shape: Sequence[Any] | None = None) -> FakeTensor:
        """Make `real` a placeholder, and return the fake tensor that stands for it."""
        stays = role == "state" and not real.is_meta and id(real) not in self._buffers
        device = real.device if stays else self.device
        with _torch.real_tensors(), self.fake_mode:
            fake: Any = torch.empty(real.shape if shape is None else shape, dtype=real.dtype, device=device)
        fake._is_param = role == "parameter"
        if self.differentiates and real.requires_grad:
            with _torch.real_tensors(), _torch.outside_transforms():
                fake.requires_grad_()
        last = next(reversed(self.sources), None)
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            node = self.graph.placeholder("p_" + "".join(c if c.isalnum() else "_" for c in name))
        node.target = node.name
        kind = TensorType(tuple(fake.shape), real.dtype, real.requires_grad)
        if real.layout is not torch.strided:
            if real.requires_grad:
                raise GraphBreak(f"{name} is sparse and needs a gradient.")
            self.sparse[id(fake)], kind = fake, kind._replace(shape=(max(_torch.num_stored(real), 1),))
            fake.sparse_layout = real.layout
        node.meta = {"type": kind, "role": role, "name": name, "module": name.rpartition(".")[0], "source": ""}
        node.meta["device"] = device
        setattr(fake, SLOT, Slot(node))
        self.sources[node] = fake
        self.values.known[node] = real if role == "parameter" else self._value_of(real)
        self._fakes.setdefault(id(real), fake)
        self._placeholders.setdefault(id(real), node)
        self._reals[id(fake)] = real
        return fake

    def placeholder_of(self, real: Tensor) -> Node | None:
        return self._placeholders.get(id(real))

    def real(self, tensor: Tensor) -> Tensor:
        """The tensor that a placeholder's fake stands for."""
        return self._reals.get(id(tensor), tensor)

    def fake(self, tensor: Tensor) -> Tensor:
        if SLOT in vars(tensor) or (isinstance(tensor, FakeTensor) and self.inside_function is not None):
            return tensor
        if isinstance(tensor, FakeTensor):
            raise self.error("uses a tensor that was made where autopar cannot see, such as inside a custom function")
        if (known := self._fakes.get(id(tensor := current(tensor)))) is not None:
            return known
        name = self.parameter_names.get(id(tensor))
        return self.add_source(tensor, "parameter" if name else "state", name or f"constant{len(self.sources)}")

    def is_traced(self, tensor: Tensor) -> bool:
        return hasattr(tensor, SLOT)

    def slot(self, tensor: Tensor) -> Slot:
        return getattr(self.fake(tensor), SLOT)

    def read(self, tensor: Tensor) -> Node:
        return self.slot(tensor).read(self.emit)

    def bind(self, fake: Tensor, slot: Slot) -> None:
        setattr(fake, SLOT, slot)
        self.made.append(weakref.ref(fake))

    def location(self) -> dict[str, Any]:
        """The module and the line of the user's code that are running."""
        source = ""
        frame: FrameType | None = sys._getframe(1)
        path = None
        while frame is not None and (path is None or not source):
            code = frame.f_code
            if not source and not is_framework(code.co_filename):
                source = f"{code.co_filename}:{frame.f_lineno}"
            if path is None and code is _torch.MODULE_CALL:
                path = self.paths.get(id(frame.f_locals["self"]))
            frame = frame.f_back
        meta: dict[str, Any] = {"module": path or "", "source": source}
        if region := self.region or _torch.checkpoint_region():
            # The number goes on the region, since holding the region would keep its arguments alive.
            if not hasattr(region, SLOT):
                setattr(region, SLOT, next(self.regions))
            meta["region"] = getattr(region, SLOT)
        return meta

    def error(self, what: str, kind: type[CaptureError] = GraphBreak) -> CaptureError:
        where = self.location()
        return kind(f"{where['module'] or 'The model'} {what} (at {where['source']}).")

    def emit(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], types: Any) -> Node:
        if len(self.graph.nodes) > MAX_OPERATORS:
            what = f"runs more than {MAX_OPERATORS:,} operators in one call, which is the limit"
            raise self.error(what, CaptureError)
        return emit(self.graph, target, args, kwargs, types, self.location())

    def detached(self, node: Node) -> Node:
        """A value as an operator reads it under `no_grad`."""
        return self.emit(self._no_grad, (node,), {}, type_of(node)) if type_of(node).requires_grad else node

    def record(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], types: Any, random: bool) -> Node:
        """Add an operator on the current values of these tensors."""

        def operand(tensor: Tensor) -> Node:
            node = self.read(tensor)
            return node if torch.is_grad_enabled() or target is aten.detach.default else self.detached(node)

        args, kwargs = tree_map_only(Tensor, operand, (args, kwargs))
        node = self.emit(target, args, kwargs, types)
        if isinstance(types, Tensor):
            node.meta["device"] = types.device
        if random:
            node.meta["random"] = self.num_random
            self.num_random += 1
        return node

    def read_data(self, node: Node, measure: Callable[[Any], Any], may_vary: bool = True) -> Any:
        """What `measure` gives for the real value of `node` in this call.

        Adds a guard: the graph is valid only for calls in which it gives the same, unless that has become a symbol.
        """
        real = self.values.compute(node, self.error)
        if any(x.meta.get("role") == "parameter" for x in ancestors([node])):
            self.breaks.append(self.location())
        with _torch.real_tensors():
            expected = measure(real)
        result = self.symbols.measured(expected) if self.symbols and may_vary else expected
        self.guards.append(
            Guard(node, measure, _copy(expected) if isinstance(expected, Tensor) else expected, result is not expected)
        )
        return result

    def value(self, tensor: Tensor) -> Tensor:
        return self.read_data(self.read(tensor), Tensor.detach, may_vary=False)

    def call(self, kernel: Any, args: Sequence[Any], result: Any, needs_data: bool = True, random: bool = False) -> Any:
        """Record one of our own kernels. `result` holds blank tensors of its results' types."""
        node = self.record(kernel, args, {}, result, random)
        node.meta |= {"by_data": True} if needs_data else {}
        self.bind_results(result, node)
        return result

    def blank(self, shape: Sequence[Any], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A fake tensor that no node makes yet."""
        with _torch.real_tensors(), self.fake_mode:
            return torch.empty(shape, dtype=dtype or like.dtype, device=like.device)

    def maker_of_likes(self, x: Tensor) -> Callable[[], Tensor]:
        """Makes blank tensors with the sizes, strides and type of `x`, and does not keep it alive."""
        shape, strides, dtype, device = x.shape, x.stride(), x.dtype, x.device

        def make() -> Tensor:
            with self.fake_mode:
                return torch.empty_strided(shape, strides, dtype=dtype, device=device)

        return make

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = sys.gettrace()
        sys.settrace(None)  # it follows the model's code, and would only slow torch's
        try:
            return self._on_operator(op, args, kwargs or {})
        finally:
            sys.settrace(trace)

    def _on_operator(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._literal(args[0])
        fake_args, fake_kwargs = tree_map_only(Tensor, self.fake, (args, kwargs))
        written = _torch.written_arguments(op, fake_args, fake_kwargs)
        if self.inside_function is not None:
            self.inside_function.append((op, tensors_in((fake_args, fake_kwargs)), written))
            return op(*fake_args, **fake_kwargs)
        if kwargs.get("generator") is not None:
            what = "draws from its own torch.Generator, which the ranks do not share. Use the default one"
            raise self.error(what, CaptureError)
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

    def _dtype_under_autocast(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
        """For an operator whose parts are not recorded, so that autocast's casts among them would be lost."""
        if not self.autocast or not (op in SPELLINGS or op in kernels.KERNELS or self.keep(op) or is_tried(op)):
            return None
        key = op, torch.get_autocast_dtype(self.autocast), *(x.dtype for x in tensors_in((args, kwargs)))
        if key not in self._inner_casts:
            self._inner_casts[key] = dtype_from_inner_casts(op, args, kwargs, self.device)
        return self._inner_casts[key]

    def _dispatch(self, op: OpOverload, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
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

    def _record_operator(self, op: OpOverload, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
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

    def bind_results(self, result: Any, node: Node) -> None:
        if isinstance(result, Tensor):
            self.bind(result, Slot(node))
        else:
            for index, fake in enumerate(result):
                self.bind(fake, Slot(emit_result(node, index)))

    def record_closure(
        self, function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any], result: Any, random: bool
    ) -> Node:
        """Record a call whose arguments or results FX cannot hold, as a function from tensors to tensors.

        A float that changes from call to call is an operand too.
        """
        args, kwargs = tree_map_only((torch.SymInt, torch.SymBool), pinned, (args, kwargs))
        kinds = Tensor, torch.SymFloat
        arguments, single = template((args, kwargs), kinds), isinstance(result, Tensor)

        def call(*operands: Any) -> Any:
            args, kwargs = arguments(operands)
            out = function(*args, **kwargs)
            return out if single else tensors_in(out)

        constants = [x for x in tree_leaves((args, kwargs)) if isinstance(x, int | float | str)]
        results = result if single else tensors_in(result)
        target = named(call, name, constants=constants, arguments=arguments)
        node = self.record(
            target, [x for x in tree_leaves((args, kwargs)) if isinstance(x, kinds)], {}, results, random
        )
        self.bind_results(results, node)
        return node

    def _literal(self, real: Tensor) -> Tensor:
        """`torch.tensor(...)` makes a new tensor on every call, which the model may then write to."""
        if self.inside_function is not None:
            return aten.lift_fresh.default(real)
        source = self.fake(_copy(real))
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

    def _write(self, op: OpOverload, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        shapes = [x.shape for x in written]
        result = op(*args, **kwargs)
        if shapes != [x.shape for x in written]:
            raise self.error(f"resizes a tensor through the out= argument of {op}")
        functional = WRITTEN_VALUES.get(op) or _torch.out_of_place(op)
        random = _is_random(op, args, kwargs)
        if functional is not None and len(written) == 1 and not random:
            with self:
                values = [functional(*args, **kwargs).to(written[0].dtype)]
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


def pinned(nest: Any) -> Any:
    """Specialize symbolic numbers to their present values. The graph is then valid only for those."""
    return tree_map_only(SYMBOLIC, lambda x: {torch.SymInt: int, torch.SymFloat: float}.get(type(x), bool)(x), nest)


def _copy(real: Tensor) -> Tensor:
    with _torch.real_tensors():
        return real.detach().clone()


def _on_copies(op: OpOverload, positions: list[int]) -> Callable[..., list[Tensor]]:
    """`op` as a function that returns the operands it would write to, and then its other results."""

    def run(*args: Any, **kwargs: Any) -> list[Tensor]:
        leaves = [x.clone() if i in positions else x for i, x in enumerate(tensors_in((args, kwargs)))]
        args, kwargs = template((args, kwargs))(leaves)
        results = tensors_in(op(*args, **kwargs))
        return [leaves[i] for i in positions] + [x for x in results if not any(x is leaf for leaf in leaves)]

    return run
