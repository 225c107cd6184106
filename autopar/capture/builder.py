"""Builds a capture's FX graph: placeholders for tensors, nodes for operators, and guards for what Python reads."""

from __future__ import annotations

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
from autopar._torch import FakeTensor, OpOverload, tree_leaves, tree_map_only
from autopar.capture.aliases import Slot
from autopar.capture.arguments.structure import template, tensors_in
from autopar.capture.call_log import LoggedCall
from autopar.capture.guards import Guard, Values
from autopar.capture.python_state.held import own_parameters
from autopar.capture.stand_ins.effects import Effect
from autopar.capture.symbols import SYMBOLIC, Symbols
from autopar.errors import CaptureError, GraphBreak
from autopar.ir.graph import Role, TensorType, ancestors, emit, emit_result, is_parameter, named, type_of
from autopar.runtime.kernels.ops import without_history
from autopar.runtime.params.replaced import current
from autopar.util.frames import is_framework
from autopar.util.strides import order_of, strides_for

aten = torch.ops.aten
SLOT = "_autopar_slot"
MAX_OPERATORS = 200_000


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
    inline: Callable[[OpOverload], Callable[..., object] | None] | None = None
    follows_counts: bool = True  # a loop over experts may be captured without the lengths of its slices
    forward_mode: bool = False  # the graph will run under forward-mode AD, which `no_grad` does not stop
    agree: Callable[[Tensor], Tensor] | None = None  # gives the first rank's, of a tensor that may differ by rounding
    copies_blocks: bool = True  # of equal blocks, only one is traced
    has_gaps: bool = False  # the inputs' stand-ins skip elements in memory where they do
    is_repeat: bool = False  # the call has been traced before, so libraries have set themselves up


class GraphBuilder:
    """Keeps the graph, and for each fake tensor the node that holds its value."""

    def __init__(self, setting: Setting) -> None:
        self.graph, self.symbols = Graph(), setting.symbols
        self.fake_mode = _torch.fake_mode(self.symbols.env if self.symbols else None)
        self.device = setting.device
        self.values = Values(setting.seed, self.symbols, reads_parameters=setting.reads_parameters, agree=setting.agree)
        self.breaks: list[dict[str, object]] = []  # where values that depend on parameters were read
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
        self._fakes: dict[int, FakeTensor] = {}
        self._reals: dict[int, Tensor] = {}
        self.parameter_names = {id(parameter): name for name, parameter in own_parameters(setting.root).items()}
        self.holds_objects = False  # whether a node will use the model's Python objects when it runs
        self.kept: list[tuple[object, str]] = []  # the code and the objects that nodes hold, and where that was
        self.calls: list[LoggedCall] = []
        self.effects: list[Effect] = []
        self.reads_strides = False
        self.paths = {id(module): path for path, module in setting.root.named_modules()}
        self._buffers = set(map(id, setting.root.buffers()))
        self.regions = itertools.count()
        self.num_random = self.num_copied_blocks = 0
        self._placeholders: dict[int, Node] = {}

    def add_source(
        self, real: Tensor, role: Role, name: str, shape: Sequence[Any] | None = None, strides: Sequence[Any] = ()
    ) -> FakeTensor:
        """Make `real` a placeholder, and return the fake tensor that stands for it."""
        stays = role == "state" and not real.is_meta and id(real) not in self._buffers
        device = real.device if stays else self.device
        with _torch.real_tensors():
            order = order_of(real)
        with _torch.real_tensors(), self.fake_mode:
            shape = real.shape if shape is None else shape
            fake: Any = torch.empty_strided(
                shape, strides or strides_for(shape, order), dtype=real.dtype, device=device
            )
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
        node.meta |= {"device": device, "on_host": role == "input" and not real.is_cuda}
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
        meta: dict[str, object] = {"module": path or "", "source": source}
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

    def record(
        self, target: object, args: Sequence[object], kwargs: dict[str, object], types: object, random: bool
    ) -> Node:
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

    def read_data(self, node: Node, measure: Callable[[Any], object], may_vary: bool = True) -> Any:
        """What `measure` gives for the real value of `node` in this call.

        Adds a guard: the graph is valid only for calls in which it gives the same, unless that has become a symbol.
        """
        real = self.values.compute(node, self.error)
        if any(is_parameter(x) for x in ancestors([node])):
            self.breaks.append(self.location())
        with _torch.real_tensors():
            expected = measure(real)
        result = self.symbols.measured(expected) if self.symbols and may_vary else expected
        self.guards.append(
            Guard(
                node,
                measure,
                plain_copy(expected) if isinstance(expected, Tensor) else expected,
                result is not expected,
            )
        )
        return result

    def value(self, tensor: Tensor) -> Tensor:
        return self.read_data(self.read(tensor), Tensor.detach, may_vary=False)

    def call(
        self,
        kernel: Callable[..., object],
        args: Sequence[object],
        result: Any,
        needs_data: bool = True,
        random: bool = False,
    ) -> Any:
        """Record one of our own kernels. `result` holds blank tensors of its results' types."""
        node = self.record(kernel, args, {}, result, random)
        node.meta |= {"by_data": True} if needs_data else {}
        self.bind_results(result, node)
        return result

    def blank(self, shape: Sequence[int | torch.SymInt], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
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

    def bind_results(self, result: Any, node: Node) -> None:
        if isinstance(result, Tensor):
            self.bind(result, Slot(node))
        else:
            for index, fake in enumerate(result):
                self.bind(fake, Slot(emit_result(node, index)))

    def record_closure(
        self,
        function: Callable[..., Any],
        name: str,
        args: object,
        kwargs: dict[str, object],
        result: object,
        random: bool,
    ) -> Node:
        """Record a call whose arguments or results FX cannot hold, as a function from tensors to tensors.

        A float that changes from call to call is an operand too.
        """
        args, kwargs = tree_map_only((torch.SymInt, torch.SymBool), pinned, (args, kwargs))
        kinds = Tensor, torch.SymFloat
        arguments, single = template((args, kwargs), kinds), isinstance(result, Tensor)

        def call(*operands: object) -> Any:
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


def pinned(nest: object) -> Any:
    """Specialize symbolic numbers to their present values. The graph is then valid only for those."""
    return tree_map_only(SYMBOLIC, lambda x: {torch.SymInt: int, torch.SymFloat: float}.get(type(x), bool)(x), nest)


def plain_copy(real: Tensor) -> Tensor:
    with _torch.real_tensors():
        return real.detach().clone()
