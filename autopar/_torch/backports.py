"""Gives the DTensor of torch 2.11 and 2.12 what autopar needs, and later versions have."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autopar._torch.operators import is_composite

_PLAIN_ATTRIBUTES = [getattr(Tensor, name) for name in ("grad", "shape", "dtype", "device", "ndim", "requires_grad")]
_DETOURS: list[Callable[[], TorchDispatchMode]] = []


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def before_gradients_are_added() -> None:
    """For a node that gives a parameter's gradient, which autograd may add to a plain one. See the detour below."""
    for detour in _DETOURS if torch._C._current_graph_task_id() >= 0 else ():
        torch._C._push_on_torch_dispatch_stack(detour())


def run_below_mode(op: Any, types: Sequence[Any], args: Sequence[object], kwargs: dict[str, Any]) -> object:
    """For a mode that passes an operator on. Another library's subclass may hold ours, as torchao's state does.

    Its dispatch runs with `__torch_function__` off, so older versions need the detour there too.
    """
    if not (_DETOURS and types and hasattr(types[0], "__tensor_flatten__")) or issubclass(types[0], DTensor):
        return op(*args, **kwargs)
    with _DETOURS[0]():
        return types[0].__torch_dispatch__(op, types, args, kwargs)


def restore_subclass_dispatch(cls: Any, in_backward: bool = True) -> None:
    """Older versions skip the `__torch_dispatch__` of a subclass of DTensor, so calls are led there by a mode.

    Their nodes in autograd enter that mode too. The engine drops it again when it has finished with a node.
    """
    if torch.__version__ >= "2.13":
        return

    class Detour(TorchDispatchMode):
        """Hands the operators that involve `cls` to its own dispatch."""

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if cls not in types:
                return op(*args, **(kwargs or {}))
            with Detour() if is_composite(op) else contextlib.nullcontext():  # its parts need the detour too
                return cls.__torch_dispatch__(op, types, args, kwargs)

    def detour_nodes(nodes: list[Any], made: range) -> None:
        seen = set()
        while nodes:
            if (node := nodes.pop()) and node not in seen and node._sequence_nr() in made:
                seen.add(node)
                node.register_prehook(lambda _: before_gradients_are_added())
                nodes += [earlier for earlier, _ in node.next_functions]

    def torch_function(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = getattr(function, "__name__", "") == "__get__" and function.__self__ in _PLAIN_ATTRIBUTES
        first = torch._C._autograd._get_sequence_nr()
        with torch._C.DisableTorchFunctionSubclass():
            with contextlib.nullcontext() if is_attribute or is_faking() else Detour():  # a capture's modes go first
                result = function(*args, **(kwargs or {}))
            if (last := torch._C._autograd._get_sequence_nr()) > first:
                detour_nodes([x.grad_fn for x in tree_leaves(result) if isinstance(x, Tensor)], range(first, last))
        return result

    cls.__torch_function__ = classmethod(torch_function)
    if in_backward:
        _DETOURS.append(Detour)


def _gather_any_stride() -> None:
    """Older versions refuse to gather a strided shard unless it stands for an order of axes. Later ones fall back."""
    from torch.distributed.tensor._redistribute import DTensorRedistributePlanner as Planner

    by_graph = Planner.generate_graph_based_transform_infos

    def generate(self: Any, source: Any, target: Any, shape: Any) -> Any:
        try:
            return by_graph(self, source, target, shape)
        except ValueError:
            return self.generate_greedy_transform_infos(source, target)

    Planner.generate_graph_based_transform_infos = generate  # type: ignore[method-assign, assignment]


def _differentiate_conversions_twice() -> None:
    """In 2.11 the backward of `to_local` and of `redistribute` cuts the graph, so a second derivative loses terms."""
    from torch.distributed.tensor._api import _ToTorchTensor
    from torch.distributed.tensor._redistribute import Redistribute

    def keeping_history(backward: Callable[..., Any], convert: Callable[[Any, DTensor], DTensor]) -> Any:
        def run(ctx: Any, grad: Tensor) -> Any:
            result, *others = backward(ctx, grad)
            return convert(grad, result) if torch.is_grad_enabled() and grad.requires_grad else result, *others

        return staticmethod(run)

    def from_local(grad: Tensor, like: DTensor) -> DTensor:
        return DTensor.from_local(grad, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())

    def redistribute(grad: DTensor, like: DTensor) -> Any:
        return grad.redistribute(placements=like.placements).to(like.dtype)

    for function, convert in ((_ToTorchTensor, from_local), (Redistribute, redistribute)):
        function.backward = keeping_history(function.backward, convert)  # type: ignore[method-assign]


def patch_older_dtensor() -> None:
    """For the rest of the process."""
    if torch.__version__ < "2.13":
        _gather_any_stride()
        torch.serialization.add_safe_globals([_StridedShard])  # for a shard that `torch.save` has written
    if torch.__version__ < "2.12":
        _differentiate_conversions_twice()
