"""What torch knows of an operator: its schema, its parts and its Python code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from autopar._torch.modes import with_autocast

_has_kernel_for = torch._C._dispatch_has_kernel_for_dispatch_key
ZERO_TENSOR = torch.ops.aten._efficientzerotensor.default
PAD_PACKED = torch._pad_packed_sequence
ITEM = torch.ops.aten._local_scalar_dense.default
assert_async = torch._assert_async


def device_asked_for(op: OpOverload, args: Sequence[object]) -> torch.device | None:
    """A fake tensor's device, if that is all that `op` gives."""
    return getattr(args[0], "fake_device", None) if op is torch.ops.prim.device.default else None


def is_composite(op: OpOverload) -> bool:
    """Whether torch itself defines `op` as a sequence of other operators."""
    return torch._C._dispatch_has_kernel(op.name()) and _has_kernel_for(
        op.name(), DispatchKey.CompositeImplicitAutograd
    )


def has_autocast_policy(op: OpOverload, device_type: str) -> bool:
    return _has_kernel_for(op.name(), getattr(DispatchKey, f"Autocast{device_type.upper()}"))


def run_composite(op: OpOverload, args: Sequence[object], kwargs: dict[str, object], autocast: str | None) -> object:
    """Run the operators that make up `op`, from inside a dispatch mode.

    As in eager mode, autocast on the device type `autocast` sees them unless it has handled `op` itself.
    """
    casts = autocast is not None and not has_autocast_policy(op, autocast)
    with with_autocast(autocast) if casts and autocast else contextlib.nullcontext():
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def run_on_fakes(op: OpOverload, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    """Older versions give an LSTM's last states one dimension too many, unless it takes oneDNN's path."""
    result = op(*args, **kwargs)
    if op is torch.ops.aten.lstm.input:
        return result[0], *(x.reshape(like.shape) for x, like in zip(result[1:], args[1], strict=True))
    return result


def overloads_of(op: object) -> list[OpOverload]:
    """Those of a `custom_op` or of an entry such as `torch.ops.aten.add`."""
    if isinstance(op, torch.library.CustomOpDef):
        return [op._opoverload]
    return [getattr(op, name) for name in op.overloads()] if isinstance(op, torch._ops.OpOverloadPacket) else []


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def argument_values(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, object]:
    """A call's arguments by name, defaults included."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written_arguments(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> list[Tensor]:
    """The tensors that this call writes to."""
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_positions(op)]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)] if written else []


def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor`, if there is such an operator with the same arguments."""
    name = op.overloadpacket.__name__
    packet = getattr(getattr(torch.ops, op.namespace), name[:-1], None) if name.endswith("_") else None
    other = getattr(packet, op._overloadname, None)
    return other if other is not None and argument_names(other) == argument_names(op) else None


def multiplies_in_tf32() -> bool:
    """The older flags raise when they are read after a script has set the newer ones."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def convolves_in_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


@functools.cache
def returns_its_arguments(op: OpOverload) -> bool:
    """Whether the results are just the arguments that `op` writes to."""
    results = op._schema.returns
    return len(results) == len(written_positions(op)) and all(result.alias_info for result in results)


@functools.cache
def returns_tensors(op: OpOverload) -> bool:
    return all("Tensor" in str(result.type) for result in op._schema.returns)


@functools.cache
def written_positions(op: OpOverload) -> list[tuple[int, str]]:
    """The position and the name of each argument that `op` writes to."""
    arguments = enumerate(op._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]


def batch_statistics(x: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, in the dtype of `like`."""
    if type(x) is Tensor and x.dtype == like.dtype:  # it is several times as fast, and has no fake kernel
        return torch.batch_norm_update_stats(x, None, None, 0)
    return torch.var_mean(x.to(like.dtype), [0, *range(2, x.ndim)], correction=0)[::-1]


def spelt_out(op: OpOverload) -> Callable[..., Any]:
    """torch's own definition of `op` by other operators. Its table is slow to import, so that waits for the call."""

    def run(*args: object, **kwargs: object) -> Any:
        from torch._decomp import decomposition_table

        return decomposition_table[op](*args, **kwargs)

    return run


def python_code_of(op: OpOverload, device_type: str) -> Callable[..., object] | None:
    """What a `custom_op` runs on this device, or else torch's definition of `op` by other operators."""
    from torch._decomp import decomposition_table
    from torch._library.custom_ops import OPDEFS

    if (custom := OPDEFS.get(op.name())) is None:
        return decomposition_table.get(op)
    return custom._backend_fns.get(device_type) or custom._backend_fns.get(None)


def product_precisions() -> tuple[str, str]:
    """Those of fp32 matmuls, on CUDA and on a CPU."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul"), torch._C._get_fp32_precision_getter(
        "mkldnn", "matmul"
    )


@contextlib.contextmanager
def with_product_precisions(precisions: tuple[str, str]) -> Iterator[None]:
    def set_to(values: tuple[str, str]) -> None:
        for backend, now, value in zip(("cuda", "mkldnn"), product_precisions(), values, strict=True):
            if value != now:
                torch._C._set_fp32_precision_setter(backend, "matmul", value)

    before = product_precisions()
    set_to(precisions)
    try:
        yield
    finally:
        set_to(before)
