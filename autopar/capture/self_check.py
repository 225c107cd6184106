"""Proves, once in a process, that each way in which autopar intercepts torch and Python really fires.

They rest on private behaviour, and one that a new release had switched off would give wrong numbers with no error.
The probes here capture tiny models. Those in `_torch/probes.py` need no capture.
"""

from __future__ import annotations

import functools
import platform
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autopar import _torch
from autopar._torch import probes
from autopar.capture.arguments.call import Call
from autopar.capture.builder import Setting
from autopar.capture.program import Program, capture
from autopar.errors import GraphBreak
from autopar.ir.graph import module_of
from autopar.util.scopes import running_instead
from autopar.util.versions import refusal, warn_if_untested

Forward = Callable[[Any, Tensor], Any]
_UNTESTED = "Its interceptions have passed the self-check, but a job may be slower or stop with an error."


class _Model(nn.Module):
    """Its `forward` is the given function, from a file that is not autopar's, so that its reads are followed."""

    def __init__(self, forward: Forward, scope: dict[str, Any]) -> None:
        super().__init__()
        code = forward.__code__.replace(co_filename="<autopar's self-check>")
        self.body = types.FunctionType(code, scope, closure=forward.__closure__)
        self.child, self.scale = nn.Tanh(), 2.0

    def forward(self, x: Tensor) -> Any:
        return self.body(self, x)


def _capture(model: nn.Module) -> Program:
    call = Call((torch.ones(2, dtype=torch.float32, requires_grad=True),), {})
    return capture(model, model.forward, call, Setting(model, torch.device("cpu"), lambda op: False))


def _nodes(forward: Forward) -> list[torch.fx.Node]:
    graph = _capture(_Model(forward, {**globals()})).graph
    return [node for node in graph.nodes if node.op == "call_function"]


class _Double(torch.autograd.Function):
    """It is never run backward."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor) -> Tensor:
        return x * 2


_double = _Double.apply


def operators() -> bool:
    """operators are recorded, each with its module"""
    nodes = _nodes(lambda model, x: model.child(x))
    return [(node.target, module_of(node)) for node in nodes] == [(torch.ops.aten.tanh.default, "child")]


def casts_and_draws() -> bool:
    """autocast's casts and random operators are recorded as such"""

    def forward(model: object, x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return torch.rand_like(x[None] @ x[:, None])

    *_, drawn = _nodes(forward)
    return "random" in drawn.meta and drawn.meta["type"].dtype == torch.bfloat16


def recorded_functions() -> bool:
    """a custom autograd.Function keeps its backward in the graph"""
    nodes = _nodes(lambda model, x: _double(_Double.apply(x)))
    is_whole = [getattr(node.target, "function", None) for node in nodes] == [_Double, _Double]
    return is_whole and nodes[-1].meta["type"].requires_grad


def recorded_checkpoints() -> bool:
    """checkpointed regions keep their gradients in the graph"""

    def forward(model: Any, x: Tensor) -> Tensor:
        x = checkpoint(model.child, x, use_reentrant=True)
        return checkpoint(model.child, x, use_reentrant=False, preserve_rng_state=False)

    nodes = [node for node in _nodes(forward) if node.target is torch.ops.aten.tanh.default]
    return [node.meta.get("region") for node in nodes] == [0, 1] and nodes[-1].meta["type"].requires_grad


def tensor_methods() -> bool:
    """requires_grad and register_hook are intercepted"""

    def forward(model: object, x: Tensor) -> Tensor:
        if (y := x.sin()).requires_grad:
            y.register_hook(abs)
        return y

    return [node.name for node in _nodes(forward)] == ["sin_default", "register_hook"]


def data_reads() -> bool:
    """reads of a tensor's values are guarded"""
    reads: list[Forward] = [lambda model, x: x.detach().numpy().size, lambda model, x: x.tolist()]
    return all(_capture(_Model(read, {})).guards for read in reads)


def uncapturable_calls() -> bool:
    """backward, retain_grad and assignments to .data are graph breaks"""
    calls: list[Forward] = [
        lambda model, x: x.sum().backward(),
        lambda model, x: x.retain_grad(),
        lambda model, x: setattr(x, "data", x + 1),
    ]
    for call in calls:
        try:
            _capture(_Model(call, {}))
        except GraphBreak:
            continue
        return False
    return True


def addresses() -> bool:
    """a fake tensor has no address to launch a kernel on, in Python or in C++"""
    try:
        _nodes(lambda _, x: x.data_ptr())
        return False
    except GraphBreak:
        pass
    with _torch.fake_mode():
        try:
            torch.empty(2).data_ptr()
            return False
        except RuntimeError as error:
            return _torch.wanted_an_address(error)


def python_state() -> bool:
    """a graph is guarded on the attributes, submodules, globals and closure variables that its code has read"""
    cell, scope = {"scale": 2.0}, {"SCALE": 2.0}
    model = _Model(lambda model, x: model.child(x) * (model.scale * SCALE * cell["scale"]), scope)  # type: ignore[name-defined]  # noqa: F821
    state = _capture(model).state
    for holder, key in ((vars(model), "scale"), (scope, "SCALE"), (cell, "scale")):
        held_before = state.hold()
        holder[key] = 3.0
        if not held_before or state.hold():
            return False
        holder[key] = 2.0
    model.add_module("child", nn.Tanh())
    return not state.hold()


def replaced_code() -> bool:
    """a library's function can be replaced under all its names"""

    def function() -> bool:
        return False

    with running_instead(function, lambda: True):
        return function()


PROBES = (
    *probes.PROBES,
    operators,
    casts_and_draws,
    recorded_functions,
    recorded_checkpoints,
    tensor_methods,
    data_reads,
    uncapturable_calls,
    addresses,
    python_state,
    replaced_code,
)


def _run_probes() -> None:
    for probe in PROBES:
        failure = f"on Python {platform.python_version()}, the self-check cannot show that {probe.__doc__}"
        try:
            has_passed = probe()
        except GraphBreak:  # as under a debugger. The model's own code then runs in Python too.
            continue
        except Exception as error:
            raise refusal("torch", failure) from error
        if not has_passed:
            raise refusal("torch", failure)


@functools.cache
def check_interceptions() -> None:
    """Raises a VersionError if one does not fire."""
    probes.run_apart(_run_probes)
    warn_if_untested("torch", _UNTESTED)
