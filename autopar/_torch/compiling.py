"""What autopar needs of `torch.compile`."""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch._ops import OpOverload

outside_compile: Any = torch._disable_dynamo


def effectful_operator(schema: str, run: Callable[..., object], fake: Callable[..., object]) -> OpOverload:
    """A new operator that torch.compile takes to have side effects."""
    name, bracket, rest = schema.partition("(")
    torch.library.define(qualified := f"autopar::{name}", bracket + rest)
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    torch.library._register_effectful_op(qualified, EffectType.ORDERED)
    return getattr(torch.ops.autopar, name).default


def compile_whole(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """As one graph, in which only marked sizes are symbols. Inductor may split their range, at a compilation each."""
    limit: dict[str, Any] = {"recompile_limit": 256} if torch.__version__ >= "2.13" else {}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options, **limit)

    def without_donating(*inputs: Tensor) -> Sequence[Tensor]:
        """A backward that overwrites its saved tensors would refuse a later `retain_graph=True`."""
        with torch._functorch.config.patch(donated_buffer=False):
            outputs = compiled(*inputs)
        if node := compiled_backward(outputs, inputs):
            metadata = node._forward_cls.metadata
            metadata.bw_donated_idxs = metadata.bw_donated_idxs or []  # torch takes its own None for some
        return outputs

    return without_donating


def mark_dynamic(tensor: Tensor, dim: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def compiled_backward(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
    """The autograd node that a compiled call has made, if any. An input that it passes through keeps its own."""
    made = {x.grad_fn for x in outputs} - {x.grad_fn for x in inputs}
    return next((node for node in made if isinstance(node, torch.autograd.function.BackwardCFunction)), None)


def is_under_compile() -> bool:
    """Whether `torch.compile` has been put around one of the nearest callers."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 12)
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in frames)


def never_compiling() -> contextlib.AbstractContextManager[object]:
    """A compiled function runs its own code. Without Dynamo loaded, there is none."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()
