"""What becomes of the Parameter objects that a model had before it was wrapped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch

_GRAD: Any = Tensor.grad


class Replaced(nn.Parameter):
    """Stands for its `successor` wherever the old object is still held: in a tuple, a closure or the script.

    Python cannot give an object DTensor's class, so the parallel parameter has to be a new one.
    """

    successor: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, object] | None = None
    ) -> Any:
        args, kwargs = _torch.tree_map_only(Replaced, current, (args, kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return getattr(args[0], func.__self__.__name__)
        if name == "__set__":
            return setattr(args[0], func.__self__.__name__, args[1])
        is_method = args and func is getattr(Tensor, name, None)
        return getattr(type(args[0]), name)(*args, **kwargs) if is_method else func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.successor)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return memo.get(id(self.successor)) if id(self.successor) in memo else self.successor.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.successor.__reduce_ex__(protocol)


def current(tensor: Tensor) -> Tensor:
    return tensor.successor if type(tensor) is Replaced else tensor


def _pass_on_gradient(old: Any) -> None:
    """An `autograd.Function` takes its arguments as they are, and so gives its gradient to the old object."""
    with _torch.no_subclass_functions():
        grad = _GRAD.__get__(old)
        _GRAD.__set__(old, None)
    if grad is not None:
        old.successor.full_tensor().backward(grad)


def replace(old: Any, new: Tensor) -> None:
    """Free the memory of `old`, and lead every later use of it to `new`."""
    old.grad = None
    _torch.clear_hooks(old)
    if type(old) is nn.Parameter:
        old.data = torch.zeros((), dtype=old.dtype, device=old.device).expand(old.shape)
        if old.requires_grad:
            old.register_post_accumulate_grad_hook(torch.enable_grad()(_pass_on_gradient))
    old.__class__, old.successor = Replaced, new
