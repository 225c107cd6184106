"""Sizes and numbers that fake tensors treat as unknown."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

check = torch._check


def memory_order(x: Tensor) -> tuple[int, ...]:
    """The dimensions from the greatest stride to the least. It puts no condition on symbolic sizes."""
    strides = [step if isinstance(step, int) else present_value(step) for step in x.stride()]
    return tuple(sorted(range(x.ndim), key=lambda dim: -(strides[dim] or math.inf)))


def symbolic_number(env: Any, hint: float, name: str) -> Any:
    """A float, or a size of at least 2, that fake tensors treat as unknown."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    if isinstance(hint, float):
        symbol = env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
        return env.create_symfloatnode(symbol, hint=hint, source=source)
    return env.create_symintnode(env.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint, source=source)


def python_source(expression: object) -> str:
    """A sympy expression over sizes as Python code, which may use `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def symbolic_dispatch() -> contextlib.AbstractContextManager[object]:
    """Prefer torch's Python kernels for shapes, since some in C++ fix symbolic sizes at their present values."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def symbolic_composites() -> contextlib.AbstractContextManager[object]:
    """For code that autograd runs on symbolic sizes. In older versions, its `matmul` would fix them."""
    return symbolic_dispatch() if torch.__version__ < "2.13" else contextlib.nullcontext()


def present_value(symbol: torch.SymInt | torch.SymFloat) -> Any:
    """A symbolic number in the call that is being captured. It puts no condition on the graph."""
    return symbol.node.hint


@contextlib.contextmanager
def symbolic_math() -> Iterator[None]:
    """`math`'s functions would fix a symbol at its present value, as a cosine schedule does with the step."""

    def either(plain: Callable[..., float], symbolic: Callable[[Any], Any]) -> Callable[..., float]:
        return lambda x, *more: (
            symbolic(torch.sym_float(x))
            if isinstance(x, torch.SymInt | torch.SymFloat) and not more
            else plain(x, *more)
        )

    symbolic = {name: getattr(torch, f"_sym_{name}") for name in ("sqrt", "cos", "sin", "tanh", "log2")}
    symbolic |= {"exp": lambda x: math.e**x, "log": lambda x: symbolic["log2"](x) / math.log2(math.e)}
    with mock.patch.dict(vars(math), {name: either(getattr(math, name), each) for name, each in symbolic.items()}):
        yield
