"""Tries out each of torch's private behaviours that would stop serving us without an error.

A probe returns whether all is well, and its docstring says what it proves. `capture/self_check.py` runs them.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from autopar import _torch

Probe = Callable[[], bool]


def _leaf() -> Tensor:
    return torch.ones(2, dtype=torch.float32, requires_grad=True)


class _InBackward(torch.autograd.Function):
    """Calls `action` with its node in backward. It saves a tensor that nothing else holds."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, action: Callable[[Any], object]) -> Tensor:
        ctx.action = action
        ctx.save_for_backward(x + 1)
        return x.sum()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor, None]:
        ctx.action(ctx)
        return grad.expand(2), None


_ALIAS = _InBackward.apply


def custom_functions() -> bool:
    """calls of a custom autograd.Function are intercepted"""
    seen = []

    def handler(cls: type, run: Callable[..., Tensor], x: Tensor, action: object) -> Tensor:
        seen.append((cls, torch.is_grad_enabled()))
        return run(x * 3, action)

    with _torch.intercept_functions(handler):
        totals = [apply(_leaf(), None).item() for apply in (_InBackward.apply, _ALIAS)]
    return totals == [6, 6] and seen == [(_InBackward, True)] * 2


def checkpoints() -> bool:
    """torch.utils.checkpoint is noticed"""
    regions = []

    def region(x: Tensor) -> Tensor:
        regions.append(_torch.checkpoint_region())
        with _torch.outside_checkpoint():
            regions.append(_torch.checkpoint_region())
        return x.sin()

    checkpoint(region, _leaf(), use_reentrant=False, preserve_rng_state=False)
    return [each is not None for each in regions] == [True, False]


def module_hooks() -> bool:
    """hooks on modules are found"""
    forward, backward, early, everyone = nn.Identity(), nn.Identity(), nn.Identity(), nn.modules.module
    forward.register_forward_pre_hook(print)
    forward.register_forward_hook(print)
    backward.register_full_backward_hook(print)
    early.register_full_backward_pre_hook(print)
    with everyone.register_module_forward_pre_hook(print), everyone.register_module_forward_hook(print):
        on_all = _torch.global_hooks()
    has_backward = [_torch.has_backward_hooks(each) for each in (forward, backward, early)]
    return _torch.forward_hooks(forward) == on_all == [print, print] and has_backward == [False, True, True]


def gradient_hooks() -> bool:
    """hooks on gradients are found, copied and put in order"""
    old, new, calls = _leaf(), _leaf(), list[str]()
    old.register_hook(lambda grad: calls.append("copied"))
    old.register_post_accumulate_grad_hook(lambda leaf: calls.append("accumulated"))
    _torch.copy_hooks(old, new)
    _torch.put_hook_first(new, lambda grad: calls.append("first"))
    _torch.accumulate_gradient(new, torch.ones_like(new))
    is_found = len(_torch.gradient_hooks(old)) == 2 and len(_torch.hooks_of(old)) == 1
    return is_found and calls == ["first", "copied", "accumulated"] and new.grad is not None


def backward_passes() -> bool:
    """the start, the end and the kind of a backward pass are known"""
    x, calls = _leaf(), list[Any]()

    def look(node: object) -> None:
        _torch.after_backward(lambda: calls.append("end"))
        calls.append((_torch.backward_pass() >= 0, _torch.accumulates_everywhere(), _torch.captures_gradients(node)))

    _ALIAS(x, look).backward()
    torch.autograd.grad(_ALIAS(x, look), x)
    return _torch.backward_pass() < 0 and calls == [(True, True, False), "end", (True, False, True), "end"]


def backward_order() -> bool:
    """a node of autograd's can be made to run first"""
    x, calls = _leaf(), list[str]()
    older, newer = _ALIAS(x, lambda node: calls.append("older")), _ALIAS(x, lambda node: calls.append("newer"))
    _torch.run_first(older.grad_fn)
    (older + newer).backward()
    return calls == ["older", "newer"]


def last_uses() -> bool:
    """a saved tensor is overwritten only if nothing else can read it"""
    answers = []

    def look(node: Any) -> None:
        (saved,) = node.saved_tensors
        answers.append(_torch.is_last_use(saved))
        view = saved[1:]
        answers.append(_torch.is_last_use(view))

    loss = _ALIAS(_leaf(), look)
    loss.backward(retain_graph=True)
    loss.backward()
    return answers == [False, False, True, False]


def writes() -> bool:
    """writes in place are counted, and leave a lazy copy alone"""
    x = torch.zeros(2)
    copy, before = _torch.copy_on_write(x), _torch.version(x)
    x[:1].add_(1)
    return _torch.version(x) > before and not copy.any()


def transforms() -> bool:
    """torch.func's transforms and forward-mode AD are noticed"""
    answers = [_torch.is_transforming()]

    def look(x: Tensor) -> Tensor:
        answers.append(_torch.is_transforming() and _torch.is_vmapped(x))
        with _torch.outside_transforms():
            answers.append(_torch.is_transforming())
        return x

    torch.func.vmap(look)(torch.zeros(2))
    with torch.autograd.forward_ad.dual_level():
        answers.append(_torch.is_in_forward_mode())
    return answers == [False, True, False, True]


def subclass_dispatch() -> bool:
    """a subclass of DTensor gets its own operators"""

    class Subclass(DTensor):
        """Answers every operator with a number."""

        @classmethod
        def __torch_dispatch__(  # type: ignore[override]
            cls, op: _torch.OpOverload, types: Sequence[type], args: object = (), kwargs: object = None
        ) -> object:
            return torch.tensor(7.0)

    _torch.restore_subclass_dispatch(Subclass, in_backward=False)
    return _torch.wrapper_tensor(Subclass, (2,), torch.zeros(2)).neg().item() == 7


def _swapping(old: Tensor, new: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: new if x is old else x


def optimizers() -> bool:
    """stock optimizers step on local tensors"""
    for kind in (torch.optim.AdamW, torch.optim.SGD):
        parameter, shard = _leaf(), torch.ones(2, dtype=torch.float32)
        parameter.grad = torch.ones_like(parameter)
        _torch.step_on_local_tensors(optimizer := kind([parameter], lr=0.5), _swapping(parameter, shard))
        optimizer.step()
        if not (parameter == 1).all() or not (shard < 1).all():
            return False
    return True


def sparse_adam() -> bool:
    """SparseAdam's step is intercepted"""
    calls = []
    with _torch.intercept_sparse_adam(lambda step: lambda *lists, **settings: calls.append(lists)):
        torch.optim.SparseAdam([_leaf()]).step()
    return len(calls) == 1


def truncated_normal() -> bool:
    """nn.init.trunc_normal_ is intercepted"""
    with _torch.intercept_truncated_normal(lambda draw: lambda tensor, *args, **kwargs: tensor.fill_(7)):
        return nn.init.trunc_normal_(torch.zeros(()), generator=torch.Generator()).item() == 7


def broadcast_loading() -> bool:
    """set_state_dict(broadcast_from_rank0=True) is noticed"""
    from torch.distributed import _state_dict_utils as loading

    answers = []

    def to_local() -> Tensor:
        answers.append(_torch.copies_one_box(sys._getframe(1)))
        return torch.zeros(2)

    shard = mock.Mock(is_meta=False, to_local=to_local)
    with mock.patch.object(loading, "compute_local_shape_and_global_offset", return_value=((2,), (0,))):
        loading._distribute_tensors({"weight": (shard, torch.ones(2))}, ["weight"], torch.device("cpu"), mock.Mock())
    return answers == [True]


def blocking_collectives() -> bool:
    """a rank that is blocked in one of torch.distributed's collectives is noticed"""
    found = []

    class Instead(TorchFunctionMode):
        """Looks at the stack in place of the collective."""

        def __torch_function__(
            self, func: object, types: Sequence[type], args: object = (), kwargs: object = None
        ) -> None:
            frame = sys._getframe()
            while frame := frame.f_back:  # type: ignore[assignment]
                found.append(_torch.blocking_collective(frame))

    x, group = torch.zeros(2), mock.Mock(spec=["group_name"], group_name="probe")
    with Instead():
        torch.distributed.all_reduce(x, group=group)
    return ("all_reduce", "probe") in found


def unsplit_groups() -> bool:
    """a process group can be made without splitting the default one"""
    c10d = torch.distributed.distributed_c10d
    helper = inspect.unwrap(c10d._new_process_group_helper)
    is_torchs = getattr(helper, "__globals__", None) is vars(c10d)  # or else another library has wrapped it
    return "_get_split_source" in (helper.__code__.co_names if is_torchs else vars(c10d))


def compiled_callers() -> bool:
    """a torch.compile around a call is noticed"""
    # `run` has the same wrapper as `torch.compile`, which would import its backends for half a second.
    wrapped = torch._dynamo.run(lambda: _torch.is_under_compile())
    return wrapped() and not _torch.is_under_compile()


def autocast_blocks() -> bool:
    """an open autocast block is noticed"""
    block = torch.autocast("cpu", enabled=False)
    was_open = _torch.has_been_entered(block)
    with block:
        return not was_open and _torch.has_been_entered(block)


PROBES: tuple[Probe, ...] = (
    custom_functions,
    checkpoints,
    module_hooks,
    gradient_hooks,
    backward_passes,
    backward_order,
    last_uses,
    writes,
    transforms,
    subclass_dispatch,
    optimizers,
    sparse_adam,
    truncated_normal,
    broadcast_loading,
    blocking_collectives,
    unsplit_groups,
    compiled_callers,
    autocast_blocks,
)


def run_apart(probing: Callable[[], None]) -> None:
    """In a new thread, which is free of the script's grad mode, autocast and other modes, and unheard by its hooks."""
    # A CUDA build without a GPU installs a stand-in for the device when a fake mode is first entered. That belongs to
    # the entering thread, and torch 2.11 crashes once the thread has ended.
    with _torch.no_dispatch_modes(), _torch.FakeTensorMode():
        pass
    with contextlib.ExitStack() as stack:
        for owner in (nn.modules.module, sys.modules[torch.optim.Optimizer.__module__]):
            for name, hooks in vars(owner).items():
                if name.startswith("_global_") and isinstance(hooks, dict):
                    stack.enter_context(mock.patch.dict(hooks, clear=True))
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as thread:
            thread.submit(probing).result()
