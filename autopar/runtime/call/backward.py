"""The autograd nodes through which every backward pass enters a parallel model.

Each differentiable result gets one. They are the call's newest nodes, so autograd runs them before any collective, and
there the ranks check that all of them are going back through the same result.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import AutoparError
from autopar.runtime.call.outputs import LazyTensor
from autopar.runtime.comm.world import World

# For each differentiable result, in the order in which they are computed: the nearest others that it is computed from.
Feeds = dict[int, list[int]]
# The modules whose hooks on outputs do not look at the gradient: a FLOP counter's, and Fabric's check of its caller.
_BLIND_HOOKS = ("torch.", "lightning.fabric.wrappers")


class _Bypassed(NamedTuple):
    """A result that a later one is computed from, such as the logits under a loss.

    The caller holds a gathered copy, which the later result's gradient does not pass through.
    """

    name: str
    tensor: weakref.ref[Tensor]
    hooks: dict[int, Any]

    @property
    def is_watched(self) -> bool:
        if (tensor := self.tensor()) is not None and tensor.retains_grad:
            return True
        functions = (getattr(hook, "func", hook) for hook in self.hooks.values())
        return any(not getattr(function, "__module__", "").startswith(_BLIND_HOOKS) for function in functions)


class OpenPass:
    """Autograd calls it when a backward pass ends, and drops it uncalled if the pass raises."""

    def __init__(self, world: World) -> None:
        self._world, self._calls = world, 0
        world.control.unfinished += 1

    def __call__(self) -> None:
        self._calls += 1
        if self._calls == 1:  # go behind the callbacks that were queued later, which run collectives too
            _torch.after_backward(self)
        else:
            self._world.control.unfinished -= 1
            self._world.confirm()

    def __del__(self) -> None:
        if self._calls < 2:
            self._world.control.unfinished -= 1
            self._world.control.abort("An exception has ended its backward pass.")


class _Enter(_torch.Function):
    """The identity. It also has edges to the `bypassed` results, so that it runs if their gradient is asked for."""

    @staticmethod
    def forward(
        ctx: _torch.Context, world: World | None, name: str, bypassed: list[_Bypassed], x: Tensor, *others: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.constants = world, name, world and world.control.count, bypassed
        if world and _torch.checkpoint_region():
            # A checkpoint around the model reruns it when the first saved tensor is needed, and stops after the last.
            # Being both, this one makes every rank rerun all of the call, and at the same point.
            ctx.save_for_backward(torch.empty(0))
        return x.alias() if isinstance(x, LazyTensor) else x.detach()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        world, name, call, bypassed = ctx.constants
        if grad is not None and world:
            _ = ctx.saved_tensors
            activity = f"running backward from {name or 'the output'}"
            if world.may_run_ahead:
                world.run_ahead(activity, {"results of different calls of the model": f"number {call}"})
            else:
                problem = f"The ranks are {activity} of different calls of the model."
                world.require_same(call, lambda *_: problem, activity)
            _torch.after_backward(OpenPass(world))
        if bypassed:
            is_asked = not _torch.will_run(ctx.next_functions[0][0])
            if watched := [each.name for each in bypassed if is_asked or each.is_watched]:
                raise AutoparError(
                    f"The gradient of {name or 'the output'} does not pass through the copy of {watched[0]} that the "
                    "script holds, so retain_grad, a hook or autograd.grad would miss it there. Take that tensor from "
                    "a forward hook, or call retain_grad or register_hook inside forward."
                )
        return None, None, None, grad, *[None] * (len(ctx.next_functions) - 1)


def with_entries(world: World | None, results: Sequence[Tensor], names: Sequence[str], feeds: Feeds) -> list[Tensor]:
    """Without a `world` the results are one rank's own, and the nodes only look for gradients that would be missed."""
    entered, bypassed = [*results], dict[int, _Bypassed]()
    for number, sources in feeds.items():
        if (x := results[number]).grad_fn is None:
            continue
        earlier = [at for at in sources if entered[at].grad_fn is not None]
        for at in earlier:
            if at not in bypassed:
                bypassed[at] = _Bypassed(names[at], weakref.ref(entered[at]), _torch.hooks_of(entered[at]))
        edges = [entered[at] for at in earlier if type(entered[at]) in (Tensor, LazyTensor)]
        entered[number] = _Enter.apply(world, names[number], [bypassed[at] for at in earlier], x, *edges)
    return entered
