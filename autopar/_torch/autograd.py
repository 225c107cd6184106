"""The backward pass from inside, checkpoints, and the hooks of tensors and modules."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MODULE_CALL = torch.nn.Module._call_impl.__code__
LOAD_HOOKS = "_load_state_dict_pre_hooks"  # among a module's attributes
backward_pass = torch._C._current_graph_task_id  # its number, or -1 outside one


def checkpoint_region() -> object | None:
    """An object that stands for the non-reentrant `checkpoint` call that is running, if there is one."""
    hooks = saved_tensor_hooks()
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


def outside_checkpoint() -> contextlib.AbstractContextManager[object]:
    """Keep a `checkpoint` call that is running from counting the tensors that are saved in this block."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    return hooks if checkpoint_region() else contextlib.nullcontext()


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def global_hooks() -> list[Callable[..., object]]:
    """Those that run around every module, forward and backward."""
    module = torch.nn.modules.module
    forward = (hook for hooks in global_forward_hooks() for hook in hooks.values())
    return [*forward, *module._global_backward_pre_hooks.values(), *module._global_backward_hooks.values()]


def only_watches(hook: Callable[..., object]) -> bool:
    """torch's own hooks on all modules serve its counters of FLOPs, memory and collectives."""
    return getattr(hook, "__module__", "").startswith("torch.")


def global_forward_hooks() -> tuple[dict[int, Any], dict[int, Any]]:
    """The dicts that hold those that run before and after every module's `forward`."""
    return torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks


def parts_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and its children."""
    if isinstance(module, torch.jit.ScriptModule):  # its own are in C++, and cannot be exchanged
        return {}, {}
    return module._parameters, module._modules


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def copy_hooks(old: Tensor, new: Tensor) -> None:
    for hook in (old._backward_hooks or {}).values():
        new.register_hook(hook)
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)


def clear_hooks(tensor: Tensor) -> None:
    for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
        if hooks:
            hooks.clear()


def hooks_of(tensor: Tensor) -> dict[int, object]:
    """The dict that holds the tensor's gradient hooks, also those that are registered later."""
    Tensor.register_hook(tensor, lambda grad: None).remove()
    return tensor._backward_hooks  # type: ignore[return-value]


def put_hook_first(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
    """Attaches the earlier hooks anew as well, which `Module.to` leaves behind when it swaps a tensor subclass."""
    hooks = {key: each for key, each in (tensor._backward_hooks or {}).items() if key != -1}
    kept: Any = tensor._backward_hooks if tensor._backward_hooks is not None else collections.OrderedDict()
    kept.clear()
    kept.update({-1: hook} | hooks)
    tensor._backward_hooks = kept


def gradient_hooks(tensor: Tensor) -> list[object]:
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def accumulate_gradient(leaf: Tensor, grad: Tensor) -> None:
    """Add to `.grad` as a backward pass does, with the leaf's hooks."""
    torch.autograd.graph._engine_run_backward(
        (leaf,), (grad,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def accumulates_everywhere() -> bool:
    """From inside a backward pass: whether it is one of `backward()`, and not for chosen inputs."""
    return torch.autograd._is_checkpoint_valid()


def keeps_graph() -> bool:
    """From inside a backward pass: whether it was given `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def captures_gradients(node: Any) -> bool:
    """From inside a backward pass: whether `autograd.grad` has asked for one of the leaves right behind `node`."""
    try:
        for leaf, _ in () if accumulates_everywhere() else node.next_functions:
            _ = leaf and will_run(leaf)
    except RuntimeError:  # torch refuses the question in just that case
        return True
    return False


def run_first(node: Any) -> None:
    """Autograd is to run this node as soon as its gradients are there, as it does a leaf's."""
    node._set_sequence_nr(2**63 - 1)


def saved_tensor_hooks() -> Any:
    """The functions that pack and unpack saved tensors at present, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def will_run(node: object) -> bool:
    """From inside a backward pass: whether it goes through this autograd node."""
    return torch._C._will_engine_execute_node(node)  # type: ignore[arg-type]


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: run `callback` at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled  # whether `torch.profiler` is on
