"""Lets `torch.compile` trace a tensor subclass as a plain tensor, and leaves the running of its graphs to us."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import CompileContext

Backend = Callable[[fx.GraphModule, Sequence[object]], Callable[..., object]]


def is_dynamo_tracing() -> bool:
    return CompileContext.try_get() is not None


class _HiddenFromDynamo:
    """A method that a class lacks for as long as Dynamo traces."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> object:
        if is_dynamo_tracing():
            raise AttributeError(self._method.__name__)
        return self._method.__get__(instance, owner)


def compile_as_plain(cls: type[Any], runner: Callable[[fx.GraphModule, Backend], Callable[..., object]]) -> None:
    """For the rest of the process. A graph with a `cls` among its tensors is run by `runner(graph, backend)`.

    Without `__tensor_flatten__`, its fake tensor is a plain one. Were any patch to miss, Dynamo would raise.
    """
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables import builder

    wrap, infer_type = builder.VariableBuilder._wrap, builder.infer_subclass_type
    call_backend = OutputGraph.call_user_compiler

    def wrap_as_tensor(self: Any, value: Any) -> Any:
        if type(value) is not cls:
            return wrap(self, value)
        self.install_guards(GuardBuilder.TENSOR_MATCH)  # which it leaves out for a DTensor
        return self.wrap_tensor(value)

    def call_runner(self: Any, graph: fx.GraphModule, inputs: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        held = [*inputs, *graph.parameters(), *graph.buffers(), *vars(graph).values()]
        if any(type(part) is cls for x in held for part in inner_tensors(x)):
            return runner(graph, self.compiler_fn)
        return call_backend(self, graph, inputs, *args, **kwargs)

    vars(builder)["infer_subclass_type"] = lambda value: None if type(value) is cls else infer_type(value)
    builder.VariableBuilder._wrap = wrap_as_tensor  # type: ignore[method-assign]
    OutputGraph.call_user_compiler = call_runner  # type: ignore[assignment]
    _never_trace_methods(cls)
    cls.__tensor_flatten__ = _HiddenFromDynamo(cls.__tensor_flatten__)


def _never_trace_methods(cls: type) -> None:
    """Between a compiled function's graphs, Dynamo would take on each of them. Unlike `disable`, this costs no time."""
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    for member in vars(cls).values():
        for function in (member, *(getattr(member, name, None) for name in ("fget", "fset", "fdel", "__func__"))):
            if isinstance(function, types.FunctionType):
                set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def wraps_tensors(x: object) -> bool:
    """Whether it is a tensor that is made of others, as a quantized one is. A DTensor does not count."""
    is_other = isinstance(x, Tensor) and not isinstance(x, torch.distributed.tensor.DTensor)
    return is_other and hasattr(x, "__tensor_flatten__")


def inner_tensors(x: Any) -> list[Any]:
    """Those that it is made of, or else itself."""
    return [*named_inner_tensors(x).values()] if wraps_tensors(x) else [x]


def named_inner_tensors(x: Any) -> dict[str, Tensor]:
    return {name: getattr(x, name) for name in x.__tensor_flatten__()[0]}


def with_inner_tensors(x: Any, inner: dict[str, Tensor], shape: Sequence[int] | None = None) -> Tensor:
    """Another such tensor, made of `inner`. It may have another `shape`."""
    settings = x.__tensor_flatten__()[1]
    if shape is not None:
        settings = [torch.Size(shape) if isinstance(each, tuple) and each == x.shape else each for each in settings]
    size = x.shape if shape is None else torch.Size(shape)
    return type(x).__tensor_unflatten__(inner, settings, size, torch._prims_common.make_contiguous_strides_for(size))


def map_inner_tensors(function: Callable[[Any], Any], x: object, shape: Sequence[int] | None = None) -> Any:
    if not wraps_tensors(x):
        return function(x)
    return with_inner_tensors(x, {name: function(part) for name, part in named_inner_tensors(x).items()}, shape)
