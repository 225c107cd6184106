"""Catches what never reaches the dispatcher: custom autograd functions, hooks, and reads of a tensor's data."""

from __future__ import annotations

import collections
import functools
import math
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from autopar import _torch
from autopar._torch import FakeTensor, tree_map_only
from autopar.capture.aliases import Slot
from autopar.capture.arguments.call import attribute_names
from autopar.capture.arguments.structure import tensors_in
from autopar.capture.arguments.unread import Unread
from autopar.capture.builder import SLOT, pinned
from autopar.capture.call_log import LoggedCall, outline_of
from autopar.capture.libraries import float8
from autopar.capture.libraries.kernel_calls import LibraryCall, is_from_library
from autopar.capture.operators import kernels
from autopar.capture.operators.sparse import call_on_sparse
from autopar.capture.python_state.callers import caller_of_torch, model_frame
from autopar.capture.python_state.held import is_users
from autopar.capture.python_state.reads import ABSENT, is_atom
from autopar.capture.python_state.watching import Watcher
from autopar.capture.stand_ins.escapes import closes_over_objects
from autopar.capture.symbols import SYMBOLIC
from autopar.capture.tracer import Tracer
from autopar.errors import GraphBreak
from autopar.ir.graph import is_differentiable, is_parameter, name_of, named, role_of, type_of
from autopar.runtime.kernels.opaque import EMPTY_RESULTS
from autopar.runtime.kernels.ops import new_leaf
from autopar.util.scopes import temporarily

_REQUIRES_GRAD: Any = Tensor.requires_grad
_DATA: Any = Tensor.data
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_ADDRESSES = {Tensor.data_ptr, getattr(Tensor, "const_data_ptr", None), Tensor.__dlpack__}
_ADDRESSES |= {vars(Tensor)["__cuda_array_interface__"].__get__}
_SPLITS = (torch.tensor_split, Tensor.tensor_split)
_DETACHES = (Tensor.detach, torch.detach, _DATA.__get__)
_SETS_REQUIRES_GRAD = (Tensor.requires_grad_, _REQUIRES_GRAD.__set__)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_MOST_SYMBOLS = 64  # for the entries of one tensor
_REFUSED: dict[Any, str] = {
    **dict.fromkeys((Tensor.backward, torch.autograd.backward), "calls backward inside its forward pass"),
    Tensor.retain_grad: "calls retain_grad",
    _DATA.__set__: "assigns to a tensor's .data",
    Tensor.__repr__: "makes text of a tensor",
}
# A fake tensor has no gradient, history or memory to answer these from. torch's own code may still ask.
_PROPERTIES = {name: getattr(Tensor, name) for name in ("grad", "grad_fn", "is_leaf", "_version", "_base")}
_UNKNOWN = {each.__get__: name for name, each in _PROPERTIES.items()} | {_PROPERTIES["grad"].__set__: "grad"}
_UNKNOWN |= {getattr(Tensor, name): name for name in ("untyped_storage", "storage", "storage_offset", "is_set_to")}
_STRIDES = (Tensor.stride, Tensor.is_contiguous, Tensor.dim_order)


def _entry(position: int, x: Tensor) -> Any:
    return x.reshape(-1)[position].item()


class TakesDerivatives(BaseException):
    """`forward` does, so it is captured again with autograd running. The model's `except` must not catch this."""


def _may_have_gradients(values: object) -> bool:
    return any(is_differentiable(x.dtype) for x in tensors_in(values))


class PythonCalls(TorchFunctionMode):
    """The tracer's counterpart above autograd, which records these calls or raises a graph break."""

    def __init__(self, tracer: Tracer, watcher: Watcher) -> None:
        super().__init__()
        self._tracer = tracer
        self._watcher = watcher
        self.wants_address = False  # the model has asked for a fake tensor's, and may have caught the error
        self._is_trying = False  # a library's kernel is running on real tensors

    def __torch_function__(
        self, func: Any, classes: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, object] | None = None
    ) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        # Inside the dispatcher autocast always reads as disabled, so the tracer gets its state from here.
        tracer.autocast = tracer.device.type if torch.is_autocast_enabled(tracer.device.type) else None
        if func in _ADDRESSES and isinstance(args[0], FakeTensor):
            self.wants_address = True
            raise RuntimeError("Cannot access data pointer of a tensor while autopar captures the model.")
        if tracer.inside_function is not None or not (args or kwargs):
            return func(*args, **kwargs)
        is_transformed = _torch.is_transforming() and _may_have_gradients((args, kwargs))  # `vmap` also builds masks
        if not tracer.differentiates and (func is torch.autograd.grad or is_transformed):
            raise TakesDerivatives
        caller = None if self._is_trying else caller_of_torch(sys._getframe(1))
        if caller and func in _UNKNOWN and not tracer.inline:
            self._refuse_unknown(_UNKNOWN[func], args[0])
        tracer.reads_strides |= bool(caller) and func in _STRIDES
        if (result := self._intercept(func, args, kwargs)) is NotImplemented:
            result = func(*args, **kwargs)
        if caller and (result is None or tensors_in(result)) and func not in _UNKNOWN:
            self._log(getattr(func, "__name__", ""), (args, kwargs, result), caller)
        return result

    def _log(self, name: str, values: object, caller: types.FrameType) -> None:
        outline = outline_of(values, lambda x: vars(x).get(SLOT, "a tensor"))
        self._tracer.calls.append(LoggedCall(name, outline, f"{caller.f_code.co_filename}:{caller.f_lineno}"))

    def _refuse_unknown(self, name: str, x: Tensor) -> None:
        """A tensor that needs no gradient is a leaf with none, and so is a parameter with no history."""
        tracer = self._tracer
        node = tracer.read(x)
        is_constant = not type_of(node).requires_grad and not is_parameter(node)
        has_no_history = name in ("is_leaf", "grad_fn") and (is_parameter(node) or tracer.differentiates)
        if not (has_no_history or (is_constant and name in ("grad", "grad_fn", "is_leaf"))):
            self._watcher.recorder.give_up(str(tracer.error(f"uses a tensor's .{name}")), GraphBreak)

    def missing_attribute(self, fake: Tensor, name: str, caller: types.FrameType) -> object:
        """`__getattr__` of fake tensors. The script may have put one of that name on the real one."""
        tracer, recorder, found = self._tracer, self._watcher.recorder, ABSENT
        if not name.startswith("__") and model_frame(caller) and (real := tracer.real(fake)) is not fake:
            if id(real) in recorder.numbers:
                with self._watcher.recording():
                    found = recorder.read_tensor_attribute(real, name)
            elif name in attribute_names(real):
                recorder.give_up(str(tracer.error(f"reads the attribute {name} of an input")), GraphBreak)
        if found is ABSENT:
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")
        return found

    def _intercept(self, func: Callable[..., object], args: Any, kwargs: dict[str, Any]) -> object:
        tracer = self._tracer
        if func in _REFUSED:
            raise tracer.error(_REFUSED[func])
        if tracer.sparse and (result := call_on_sparse(tracer, func, args, kwargs)) is not NotImplemented:
            return result
        if tracer.expert_loops and (result := tracer.expert_loops.intercept(func, args, kwargs)) is not NotImplemented:
            return result
        if func in _CONSTRUCTORS and args:
            return self._construct(*args, **kwargs)
        if func in _READS and isinstance(args[0], FakeTensor):
            return self._read(func, *args, **kwargs)
        if func in _SPLITS and len(args) > 1 and isinstance(args[1], Tensor):  # it must be on the host, and has moved
            return func(args[0], pinned(self._read(Tensor.tolist, tracer.fake(args[1]))), *args[2:], **kwargs)
        if tracer.differentiates:
            return self._beside_autograd(func, args, kwargs)
        if func in kernels.BY_FUNCTION:
            return kernels.BY_FUNCTION[func](tracer, *args, **kwargs)
        if func == _REQUIRES_GRAD.__get__:
            return self._requires_grad(args[0])
        if func in _SETS_REQUIRES_GRAD:
            return self._set_requires_grad(*args, **kwargs)
        return self._register_hook(*args, **kwargs) if func is Tensor.register_hook else NotImplemented

    def _read(self, func: Callable[..., object], x: Tensor, *args: object, **kwargs: object) -> object:
        tracer = self._tracer
        if func is Tensor.tolist and tracer.symbols and tracer.symbols.measures and x.numel() <= _MOST_SYMBOLS:
            node, shape = tracer.read(x), pinned([*x.shape])
            numbers = [tracer.read_data(node, functools.partial(_entry, at)) for at in range(math.prod(shape))]
            for size in reversed(shape[1:]) if numbers else ():
                numbers = [numbers[at : at + size] for at in range(0, len(numbers), size)]
            if numbers:
                return numbers if shape else numbers[0]
        real = tracer.value(x)
        with _torch.real_tensors():
            return func(real, *args, **kwargs)

    def _construct(self, data: Any, *args: object, **options: Any) -> object:
        """A tensor from a Python value that changes is an input of the graph, or is made from its symbols."""
        if args or options.keys() - {"dtype", "device"}:
            return NotImplemented
        if type(data) is Unread:
            return Unread.as_tensor(data, **options)
        numbers = [*data] if type(data) in (list, tuple) else [data]
        if not any(isinstance(x, SYMBOLIC) for x in numbers) or not all(isinstance(x, _NUMBERS) for x in numbers):
            return NotImplemented
        is_float = any(isinstance(x, float | torch.SymFloat) for x in numbers)
        options["dtype"] = options.get("dtype") or (torch.get_default_dtype() if is_float else torch.int64)
        scalars = [torch.scalar_tensor(x, **options) for x in numbers]
        return torch.stack(scalars) if type(data) in (list, tuple) else scalars[0]

    def _beside_autograd(self, func: Callable[..., object], args: Any, kwargs: dict[str, Any]) -> object:
        """Autograd itself knows what needs a gradient, and the graph follows it."""
        tracer = self._tracer
        if func is Tensor.register_hook:
            raise tracer.error("registers a hook, and takes derivatives inside its forward pass")
        if func in _SETS_REQUIRES_GRAD and tracer.is_traced(args[0]):
            wanted, node = [*args[1:], *kwargs.values(), True][0], tracer.read(args[0])
            if node.op == "placeholder" and wanted != args[0].requires_grad:
                self._set_on_placeholder(node, wanted)
        if func not in _DETACHES:
            return NotImplemented
        with temporarily(tracer, "detaches", True):
            return func(*args, **kwargs)

    def _set_on_placeholder(self, node: Node, requires_grad: bool) -> None:
        """Each call will do the same to the caller's tensor."""
        if role_of(node) != "input" or node.users or not requires_grad:
            raise self._tracer.error(f"changes requires_grad of {name_of(node)}")
        node.meta |= {"type": type_of(node)._replace(requires_grad=True), "sets_requires_grad": True}

    def _requires_grad(self, tensor: Tensor) -> bool:
        return type_of(self._tracer.read(tensor)).requires_grad

    def _set_requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        tracer = self._tracer
        node = tracer.read(tensor)
        if type_of(node).requires_grad != requires_grad:
            if node.op == "placeholder":
                self._set_on_placeholder(node, requires_grad)
                return tensor
            leaf = tracer.emit(new_leaf, (node, requires_grad), {}, tensor)
            leaf.meta["type"] = type_of(leaf)._replace(requires_grad=requires_grad)
            tracer.bind(tensor, Slot(leaf))
        return tensor

    def _register_hook(self, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        tracer = self._tracer
        node = tracer.read(tensor)
        if node.op == "placeholder":
            raise tracer.error(f"registers a hook on {name_of(node)} in every call")
        if not type_of(node).requires_grad:
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        tracer.holds_objects = True
        hooks: collections.OrderedDict[int, object] = collections.OrderedDict()
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        tracer.kept.append((hook, str(tracer.error("registers a hook"))))

        def hooked(x: Tensor) -> Tensor:
            x = x.view_as(x)
            for kept in hooks.values():
                x.register_hook(kept)
            return x

        # The hook sees the gradient of earlier uses too.
        with tracer.graph.inserting_after(node):
            new = tracer.emit(named(hooked, "register_hook"), (node,), {}, tensor)
        node.replace_all_uses_with(new, lambda user: user is not new)
        tracer.slot(tensor).node = new
        return handle

    def call_function(self, cls: Any, run: Callable[..., Any], *args: Any, **kwargs: object) -> Any:
        """A custom `autograd.Function` becomes one node, which keeps its own backward."""
        tracer = self._tracer
        if tracer.inline or self._is_trying:
            return run(*args, **kwargs)
        is_transformed = _torch.is_transforming() or _torch.is_made_by_vmap(cls)
        if (tracer.differentiates or is_transformed) and tracer.inside_function is None:
            if not _may_have_gradients((args, kwargs)):
                return run(*args, **kwargs)  # its backward never runs, as when `vmap` builds a mask
            raise tracer.error(
                f"calls the custom function {cls.__name__}, and takes derivatives inside its forward pass"
            )
        if cls is CheckpointFunction:
            return self._reentrant_checkpoint(*args)
        if tracer.inside_function is not None or cls.__module__ == "torch.utils.checkpoint":
            return run(*args, **kwargs)
        if float8.is_float8_product(cls):
            result = float8.record_product(tracer, *args)
            self._log(cls.__name__, (args[:2], result), sys._getframe())
            return result
        inner: list[Any] = []
        recorder = self._watcher.recorder
        changes = recorder.changes if is_users(cls) else list
        changes_before = changes()
        args, kwargs = tree_map_only(Tensor, tracer.fake, (args, kwargs))
        with temporarily(tracer, "inside_function", []):
            copies = {id(x): torch.empty_like(x) for x in tensors_in((args, kwargs))}
        copied_args, copied_kwargs = tree_map_only(Tensor, lambda x: copies[id(x)], (args, kwargs))
        try:
            with temporarily(tracer, "inside_function", inner):
                result = EMPTY_RESULTS.get(cls, run)(*copied_args, **copied_kwargs)
                result = tree_map_only(Tensor, torch.empty_like, result)
        except RuntimeError as error:
            reads = isinstance(error, _torch.DataDependentOutputException | _torch.DynamicOutputShapeException)
            if not (reads or _torch.wanted_an_address(error)):
                raise
            self.wants_address = False
            if is_from_library(cls) or (tracer.keep(cls) and not reads):
                return self._record_kernel(cls, args, kwargs)
            what = "reads a tensor's value" if reads else "launches a kernel of its own"
            raise tracer.error(f"{what} inside the custom function {cls.__name__}") from error
        if is_from_library(cls) and any(op.namespace != "aten" for op, _, _ in inner):
            return self._record_kernel(cls, args, kwargs)
        if changes() != changes_before:  # it runs again in each call
            raise tracer.error(f"changes a Python object inside the custom function {cls.__name__}")
        given = set(map(id, copies.values()))
        if any(id(x) in given or tracer.is_traced(x) for _, _, written in inner for x in written):
            raise tracer.error(f"writes to an argument inside the custom function {cls.__name__}")
        # The function would get this call's gathered weights as arguments, and meet the model's own by another route.
        if any(tracer.is_traced(x) and tracer.read(x).meta.get("role") != "state" for _, xs, _ in inner for x in xs):
            raise tracer.error(f"uses a tensor inside the custom function {cls.__name__} that is not an argument")
        leaves = _torch.tree_leaves((args, kwargs))
        objects = [x for x in leaves if not (issubclass(type(x), (Tensor, *SYMBOLIC)) or is_atom(x))]
        holds_objects = bool(objects) or (id(cls) not in recorder.numbers and closes_over_objects(cls))
        tracer.kept.append(((cls, *objects), str(tracer.error(f"calls the custom function {cls.__name__}"))))
        tracer.holds_objects |= holds_objects
        device = tracer.device.type
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        contiguous = [x.is_contiguous() for x in tensors_in((args, kwargs))]

        def apply(*args: object, **kwargs: object) -> Any:
            flags = iter(contiguous)
            args, kwargs = tree_map_only(Tensor, lambda x: x.contiguous() if next(flags) else x, (args, kwargs))
            with torch.autocast(device, *autocast):
                return cls.apply(*args, **kwargs)

        random = any(torch.Tag.nondeterministic_seeded in op.tags for op, _, _ in inner)
        node = tracer.record_closure(apply, cls.__name__, args, kwargs, result, random)
        vars(node.target).update(function=cls, holds_objects=holds_objects or cls in EMPTY_RESULTS)
        self._log(cls.__name__, (args, kwargs, result), sys._getframe())
        return result

    def _record_kernel(self, cls: object, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """The model's code is not followed into the trial, whose custom functions simply run."""
        trace = sys.gettrace()
        sys.settrace(None)
        try:
            with temporarily(self, "_is_trying", True):
                return LibraryCall(self._tracer, cls, args, kwargs).record(self._tracer.keep(cls))
        finally:
            sys.settrace(trace)

    def _reentrant_checkpoint(self, function: Callable[..., object], preserve_rng_state: bool, *args: Any) -> object:
        tracer = self._tracer
        # As on one device, no gradient enters the region unless one of its arguments needs one.
        flows = torch.is_grad_enabled() and any(self._requires_grad(x) for x in args if isinstance(x, Tensor))
        with temporarily(tracer, "region", tracer.region or types.SimpleNamespace()), torch.set_grad_enabled(flows):
            # A function's result is never its very argument.
            return tree_map_only(Tensor, lambda x: x.view_as(x) if any(x is y for y in args) else x, function(*args))
