"""Every use of a private torch name, and every difference between torch versions."""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
import gc
import itertools
import logging
import math
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed._state_dict_utils import _distribute_tensors
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from autopar._torch.backports import (
    before_gradients_are_added,
    is_faking,
    patch_older_dtensor,
    restore_subclass_dispatch,
)
from autopar._torch.functions import Function, intercept_functions

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "Function",
    "FunctionalTensor",
    "OpOverload",
    "StridedShard",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
    "before_gradients_are_added",
    "intercept_functions",
    "is_faking",
    "patch_older_dtensor",
    "restore_subclass_dispatch",
    "tree_leaves",
    "tree_map_only",
]

Placements = Sequence[Placement]
_Key = torch._C.DispatchKey
_has_kernel_for = torch._C._dispatch_has_kernel_for_dispatch_key
MODULE_CALL = torch.nn.Module._call_impl.__code__
no_torch_function: Any = torch._C._disabled_torch_function_impl
below_autograd: Any = torch._C._AutoDispatchBelowAutograd
SPARSE_METHODS: tuple[str, ...] = (
    "to_dense",
    "to_sparse",
    "coalesce",
    "is_coalesced",
    "indices",
    "values",
    "sparse_dim",
    "dense_dim",
)
SPARSE_METHODS += ("_indices", "_values", "_nnz", "new")
ZERO_TENSOR = torch.ops.aten._efficientzerotensor.default
PAD_PACKED = torch._pad_packed_sequence
ITEM = torch.ops.aten._local_scalar_dense.default
no_dispatch_modes = _disable_current_modes
outside_compile: Any = torch._disable_dynamo
check = torch._check
assert_async = torch._assert_async
backward_pass = torch._C._current_graph_task_id  # its number, or -1 outside one
no_subclass_dispatch: Any = torch._C._DisableTorchDispatch
no_subclass_functions: Any = torch._C.DisableTorchFunctionSubclass
count_dispatch_modes = torch._C._len_torch_dispatch_stack


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Step out of a capture: operators run on real data again."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def fake_step(device: torch.device) -> Iterator[None]:
    """Operators run on fake tensors and record gradients, whatever modes the caller is in."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.set_multithreading_enabled(False),  # a fake mode serves one thread at a time
        fake_mode(),
    ):
        yield


@contextlib.contextmanager
def real_step(device_type: str, dtype: torch.dtype, autocasts: bool) -> Iterator[None]:
    """Operators run on real data and record gradients, in the midst of a capture."""
    with (
        real_tensors(),
        above_autograd(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        torch.autocast(device_type, dtype, autocasts),
    ):
        yield


def fake_mode(shape_env: Any = None) -> FakeTensorMode:
    """Its tensors refuse to give an address, also to C++. By default a kernel would be launched on a null one."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env)
    mode._allow_unsafe_data_ptr_access = False
    return mode


def wanted_an_address(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Cannot access data pointer" in str(error)


def memory_order(x: Tensor) -> tuple[int, ...]:
    """The dimensions from the greatest stride to the least. It puts no condition on symbolic sizes."""
    strides = [step if isinstance(step, int) else present_value(step) for step in x.stride()]
    return tuple(sorted(range(x.ndim), key=lambda dim: -(strides[dim] or math.inf)))


def device_asked_for(op: OpOverload, args: Sequence[Any]) -> torch.device | None:
    """A fake tensor's device, if that is all that `op` gives."""
    return getattr(args[0], "fake_device", None) if op is torch.ops.prim.device.default else None


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Record gradients again, from inside `__torch_dispatch__`."""
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        for key in (_Key.AutogradFunctionality, _Key.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def is_composite(op: OpOverload) -> bool:
    """Whether torch itself defines `op` as a sequence of other operators."""
    return torch._C._dispatch_has_kernel(op.name()) and _has_kernel_for(op.name(), _Key.CompositeImplicitAutograd)


def has_autocast_policy(op: OpOverload, device_type: str) -> bool:
    return _has_kernel_for(op.name(), getattr(_Key, f"Autocast{device_type.upper()}"))


def with_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    """Lets autocast see operators again, from inside a dispatch mode."""
    return torch._C._SetExcludeDispatchKeyGuard(getattr(_Key, f"Autocast{device_type.upper()}"), False)


def run_composite(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], autocast: str | None) -> Any:
    """Run the operators that make up `op`, from inside a dispatch mode.

    As in eager mode, autocast on the device type `autocast` sees them unless it has handled `op` itself.
    """
    casts = autocast is not None and not has_autocast_policy(op, autocast)
    with with_autocast(autocast) if casts and autocast else contextlib.nullcontext():
        return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def run_on_fakes(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Older versions give an LSTM's last states one dimension too many, unless it takes oneDNN's path."""
    result = op(*args, **kwargs)
    if op is torch.ops.aten.lstm.input:
        return result[0], *(x.reshape(like.shape) for x, like in zip(result[1:], args[1], strict=True))
    return result


def overloads_of(op: Any) -> list[OpOverload]:
    """Those of a `custom_op` or of an entry such as `torch.ops.aten.add`."""
    if isinstance(op, torch.library.CustomOpDef):
        return [op._opoverload]
    return [getattr(op, name) for name in op.overloads()] if isinstance(op, torch._ops.OpOverloadPacket) else []


def effectful_operator(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> OpOverload:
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
    return torch.compile(function, fullgraph=True, dynamic=False, options=options, **limit)


def mark_dynamic(tensor: Tensor, dim: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def compiled_backward(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
    """The autograd node that a compiled call has made, if any. An input that it passes through keeps its own."""
    made = {x.grad_fn for x in outputs} - {x.grad_fn for x in inputs}
    return next((node for node in made if isinstance(node, torch.autograd.function.BackwardCFunction)), None)


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def argument_values(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, defaults included."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call writes to."""
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_positions(op)]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)] if written else []


def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor`, if there is such a twin with the same arguments."""
    name = op.overloadpacket.__name__
    packet = getattr(getattr(torch.ops, op.namespace), name[:-1], None) if name.endswith("_") else None
    twin = getattr(packet, op._overloadname, None)
    return twin if twin is not None and argument_names(twin) == argument_names(op) else None


def multiplies_in_tf32() -> bool:
    """The older flags raise when they are read after a script has set the newer ones."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def convolves_in_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def is_in_dead_autocast() -> bool:
    """Whether a `torch.autocast` block for CUDA is open, which does nothing on a machine without it.

    torch's state only shows that some block is open, so the object itself has to be found.
    """
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    if not depth or torch.cuda.is_available() or torch.is_autocast_enabled("cpu"):
        return False
    blocks = (x for x in gc.get_objects() if issubclass(type(x), torch.autocast))
    return any(x.device == "cuda" and has_been_entered(x) for x in blocks)


def has_been_entered(block: torch.autocast) -> bool:
    return hasattr(block, "prev")


def active_modes() -> list[Any]:
    """The function modes, such as that of `with torch.device(...)`, and the dispatch modes."""
    modes = torch.overrides._get_current_function_mode_stack()
    return [*modes, *torch.utils._python_dispatch._get_current_dispatch_mode_stack()]


@functools.cache
def _fake_attributes() -> frozenset[str]:
    with real_tensors(), FakeTensorMode():
        return frozenset([*vars(torch.empty(0)), *dir(FakeTensor), "_is_param"])


def is_bare_fake(x: Tensor, but: str) -> bool:
    """Whether a fake tensor has no known value, and no attribute that other code has given it, `but` one."""
    return isinstance(x, FakeTensor) and x.constant is None and vars(x).keys() - _fake_attributes() <= {but}


def checkpoint_region() -> object | None:
    """An object that stands for the non-reentrant `checkpoint` call that is running, if there is one."""
    hooks = saved_tensor_hooks()
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


def outside_checkpoint() -> contextlib.AbstractContextManager[Any]:
    """Keep a `checkpoint` call that is running from counting the tensors that are saved in this block."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    return hooks if checkpoint_region() else contextlib.nullcontext()


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def global_hooks() -> list[Any]:
    """Those that run around every module, forward and backward."""
    module = torch.nn.modules.module
    forward = *module._global_forward_pre_hooks.values(), *module._global_forward_hooks.values()
    return [*forward, *module._global_backward_pre_hooks.values(), *module._global_backward_hooks.values()]


def parts_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and its children."""
    return module._parameters, module._modules


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def without_mode(mode: torch.overrides.TorchFunctionMode) -> contextlib.AbstractContextManager[Any]:
    """Lift `mode` for a while, if it is the innermost."""
    innermost = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if innermost else contextlib.nullcontext()


def symbolic_number(env: Any, hint: float, name: str) -> Any:
    """A float, or a size of at least 2, that fake tensors treat as unknown."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    if isinstance(hint, float):
        symbol = env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
        return env.create_symfloatnode(symbol, hint=hint, source=source)
    return env.create_symintnode(env.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint, source=source)


def python_source(expression: Any) -> str:
    """A sympy expression over sizes as Python code, which may use `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def symbolic_dispatch() -> contextlib.AbstractContextManager[Any]:
    """Prefer torch's Python kernels for shapes, since some in C++ fix symbolic sizes at their present values."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def symbolic_composites() -> contextlib.AbstractContextManager[Any]:
    """For code that autograd runs on symbolic sizes. In older versions, its `matmul` would fix them."""
    return symbolic_dispatch() if torch.__version__ < "2.13" else contextlib.nullcontext()


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each error, though it is raised too."""
    fakes, shapes = map(logging.getLogger, (FakeTensor.__module__, "torch.fx.experimental.recording"))
    with mock.patch.object(fakes, "disabled", True), mock.patch.object(shapes, "disabled", True):
        yield


def copy_hooks(old: Tensor, new: Tensor) -> None:
    for hook in (old._backward_hooks or {}).values():
        new.register_hook(hook)
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)


def clear_hooks(tensor: Tensor) -> None:
    for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
        if hooks:
            hooks.clear()


def hooks_of(tensor: Tensor) -> dict[int, Any]:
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


def gradient_hooks(tensor: Tensor) -> list[Any]:
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


def accumulate_gradient(leaf: Tensor, grad: Tensor) -> None:
    """Add to `.grad` as a backward pass does, with the leaf's hooks."""
    torch.autograd.graph._engine_run_backward(
        (leaf,), (grad,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def accumulates_everywhere() -> bool:
    """From inside a backward pass: whether it is one of `backward()`, and not for chosen inputs."""
    return torch.autograd._is_checkpoint_valid()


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


def is_under_compile() -> bool:
    """Whether `torch.compile` has been put around one of the nearest callers."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 12)
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in frames)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def will_run(node: Any) -> bool:
    """From inside a backward pass: whether it goes through this autograd node."""
    return torch._C._will_engine_execute_node(node)


@functools.cache
def returns_its_arguments(op: OpOverload) -> bool:
    """Whether the results are just the arguments that `op` writes to."""
    results = op._schema.returns
    return len(results) == len(written_positions(op)) and all(result.alias_info for result in results)


def returns_tensors(op: OpOverload) -> bool:
    return all("Tensor" in str(result.type) for result in op._schema.returns)


@functools.cache
def written_positions(op: OpOverload) -> list[tuple[int, str]]:
    """The position and the name of each argument that `op` writes to."""
    arguments = enumerate(op._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]


def version(tensor: Tensor) -> int:
    """How often the tensor has been written to in place."""
    return 0 if tensor.is_inference() else tensor._version


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: run `callback` at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_last_use(saved: Tensor) -> bool:
    """From inside a backward pass: whether no other tensor and no later pass can see this one's memory."""
    storage = saved.untyped_storage()  # counts as one more use
    # Memory that is shared with numpy or with another process cannot be resized.
    alone = torch._C._storage_Use_Count(storage._cdata) == 2 and storage.resizable()
    return alone and not torch._C._autograd._get_current_graph_task_keep_graph()


def copy_on_write(x: Tensor) -> Tensor:
    """A copy that shares its memory until either tensor is written to. Memory that numpy or a file owns cannot."""
    if isinstance(x, FakeTensor):
        return x.detach()
    return torch._lazy_clone(x) if x.untyped_storage().resizable() else x.clone()


def has_varlen_attention(query: Tensor, value: Tensor, dropout: float = 0.0) -> bool:
    """Whether FlashAttention can take these tensors as they are, also in backward. It looks only at their features."""
    width = query.shape[-1]
    return (
        width == value.shape[-1] and width % 8 == 0 and has_flash_attention(query.device, query.dtype, width, dropout)
    )


def has_flash_attention(device: torch.device, dtype: torch.dtype, width: int, dropout: float = 0.0) -> bool:
    """For heads of this width. Cards with little shared memory lack the backward kernels for some of the widest."""
    suits = device.type == "cuda" and dtype.itemsize == 2 and width <= 256
    if not (suits and torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()):
        return False
    capability = torch.cuda.get_device_capability(device)
    is_small = (8, 6) <= capability <= (8, 9) or capability >= (12, 0)
    return capability >= (8, 0) and not (is_small and width > 192 and (width <= 224 or dropout > 0))


def varlen_attention(*args: Any, scale: float | None, window: Sequence[int]) -> Tensor:
    """Takes query, key and value, their sequences' edges and greatest lengths, and dropout.

    `window` is how far a query sees back and ahead, or -1 for no limit.
    """
    sides = {"window_size_left": window[0], "window_size_right": window[1]}
    return torch.ops.aten._flash_attention_forward(*args, window[1] == 0, False, scale=scale, **sides)[0]


TAKE_GROUPED_HEADS = ("cpu", "flash")


def attention_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str | None:
    """The fused kernel that gives the log of each query's sum for these operands, if one does."""
    if query.device.type == "cpu":
        return "cpu"
    if not query.is_cuda or query.dtype == torch.float64 or query.shape[-1] % 8:
        return None
    return "flash" if mask is None and has_varlen_attention(query, value) else "efficient"


def _dense_features(*xs: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.contiguous() for x in xs]


def _aligned_mask(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """The efficient kernel takes a mask for every head, whose rows start at multiples of 16."""
    if mask is None:
        return None
    padded = mask.new_empty(*mask.shape[:3], -(-mask.shape[3] // 16) * 16, dtype=query.dtype)
    return padded[..., : mask.shape[3]].copy_(mask).expand(*query.shape[:3], -1)


def attention_forward(
    kernel: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    aten, xs = torch.ops.aten, _dense_features(query, key, value)
    if kernel == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu(*xs, 0.0, causal, attn_mask=mask, scale=scale)
    if kernel == "flash":
        return aten._scaled_dot_product_flash_attention(*xs, 0.0, causal, scale=scale)[:2]
    bias = _aligned_mask(mask, query)
    out, log_sum, *_ = aten._scaled_dot_product_efficient_attention(*xs, bias, True, 0.0, causal, scale=scale)
    return out, log_sum[..., : query.shape[2]]


def attention_backward(kernel: str, *arguments: Any) -> Sequence[Tensor]:
    """Takes the gradient, query, key, value, result, log of the sums, mask, causality and scale."""
    aten, xs, (log_sum, mask, causal, scale) = torch.ops.aten, _dense_features(*arguments[:5]), arguments[5:]
    if kernel == "cpu":
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(*xs, log_sum, 0.0, causal, attn_mask=mask, scale=scale)
    grad, query, key, value, out = xs
    seed = torch.zeros(2, dtype=torch.int64, device=query.device)
    if kernel == "flash":
        lengths = None, None, query.shape[2], key.shape[2]
        backward = aten._scaled_dot_product_flash_attention_backward
        return backward(*xs, log_sum.contiguous(), *lengths, 0.0, causal, seed.view(torch.uint64), seed[0], scale=scale)
    grad, out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (grad, out))
    log_sum = torch.nn.functional.pad(log_sum, (0, -query.shape[2] % 32), value=math.inf).contiguous()
    rest = out, log_sum, seed[0], seed[1], 0.0, [True, True, True, False], causal
    backward = aten._scaled_dot_product_efficient_attention_backward
    return backward(grad, query, key, value, _aligned_mask(mask, query), *rest, scale=scale)[:3]


def varlen_operator() -> OpOverload:
    """What `torch.nn.attention.varlen.varlen_attn` calls."""
    import torch.nn.attention.varlen

    return torch.ops.torch_attn._varlen_attn.default


def indexing_by_scalars() -> contextlib.AbstractContextManager[Any]:
    """Under `vmap`, `x[i]` then picks an entry for each `i`, and does not read it as a number."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def never_compiling() -> contextlib.AbstractContextManager[Any]:
    """A compiled function runs its own code. Without Dynamo loaded, there is none."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def wrapper_tensor(cls: Any, shape: Sequence[int], like: Tensor) -> Any:
    """An instance of the tensor subclass `cls` that has a shape and no data."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def wrapper_like(cls: Any, like: Tensor, device: torch.device) -> Any:
    """As `wrapper_tensor`, with the shape and strides of `like`."""
    geometry = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device=device)


def intercept_truncated_normal(wrap: Callable[[Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Replace the function behind `nn.init.trunc_normal_` and all its aliases with `wrap(function)`."""
    return mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", wrap(torch.nn.init._no_grad_trunc_normal_))


def as_duration(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=seconds)


def _default_group() -> Any:
    if torch.distributed.group.WORLD is None:
        raise ValueError("There is no default process group.")
    return torch.distributed.group.WORLD


def default_store() -> torch.distributed.Store:
    return _default_group().get_group_store()


def default_timeout() -> float:
    """The default process group's, in seconds."""
    group = _default_group()
    return group._get_backend(group._device_types[0]).options._timeout.total_seconds()


def binding_for(backend: str) -> dict[str, Any]:
    """The arguments that put a new group on the current GPU.

    From torch 2.15 on, NCCL's communicator is made with its group, and by default on the GPU that LOCAL_RANK suggests.
    Earlier versions make it at its first use, on the tensor's GPU.
    """
    is_eager = "nccl" in backend and torch.__version__ >= "2.15"
    return {"device_id": torch.device("cuda", torch.cuda.current_device())} if is_eager else {}


def named_group(ranks: Sequence[int], name: str, backend: str, timeout: float) -> Any:
    """A group that only its members make, whatever else the script has done.

    `new_group` derives a name from the groups that a rank has joined, which differ if the script has made some. And
    where the default group is bound to a GPU it splits that communicator, which all ranks have to do together.
    """
    c10d: Any = torch.distributed.distributed_c10d
    members = len(ranks), ranks.index(c10d.get_rank()), list(ranks)
    with mock.patch.object(c10d, "_get_split_source", lambda _: None):
        group, _ = c10d._new_process_group_helper(
            *members, backend, default_store(), name, timeout=as_duration(timeout), **binding_for(backend)
        )
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def forget_aborted(group: Any) -> None:
    torch.distributed.distributed_c10d._abort_process_group(group)


def causal_lower_right(num_queries: int, num_keys: int) -> Tensor:
    """torch's own function takes these numbers for a shape too, and allocates that much on the host."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # slow to import

    with no_dispatch_modes():  # a fake tensor cannot be of its class
        mask = Tensor._make_subclass(CausalBias, torch.empty(0, device="cpu"))
    vars(mask).update(variant=CausalVariant.LOWER_RIGHT, seq_len_q=num_queries, seq_len_kv=num_keys)
    return mask


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has started on each of its process groups, by name."""
    names: dict[Any, str] = dict(torch.distributed.distributed_c10d._world.pg_names)
    return {name: group._get_sequence_number_for_group() for group, name in names.items()}


def blocking_collective(frame: FrameType) -> tuple[str, str] | None:
    """The function and the group's name, if `frame` is that of one of torch.distributed's collectives."""
    c10d: Any = torch.distributed.distributed_c10d
    name = frame.f_code.co_name
    if frame.f_globals is not vars(c10d) or name not in c10d.__all__ or "send" in name or "recv" in name:
        return None
    if "group" not in (local := frame.f_locals):
        return None
    group = getattr(local["group"] or torch.distributed.group.WORLD, "group_name", None)
    return (name, group) if group else None


def copies_one_box(frame: FrameType) -> bool:
    """Whether `frame` is that of `set_state_dict(broadcast_from_rank0=True)`, which ignores strided placements."""
    return frame.f_code is _distribute_tensors.__code__


def dtensor_spec(mesh: DeviceMesh, placements: Placements, shape: Sequence[int], dtype: torch.dtype) -> DTensorSpec:
    stride = torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), stride, dtype))


def make_dtensor(local: Tensor, spec: DTensorSpec) -> DTensor:
    """Wrap `local` with no checks, no communication and no autograd."""
    return DTensor(local, spec, requires_grad=False)


def local_tensor(tensor: Tensor) -> Tensor:
    """The rank's own shard of `tensor`, outside autograd."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def step_on_local_tensors(optimizer: torch.optim.Optimizer, local: Callable[[Tensor], Tensor] = local_tensor) -> None:
    """Make a stock optimizer hand its kernels plain tensors. Its state stays as it is.

    These work element by element, so a subclass's dispatch adds nothing but time: on a CPU, more than the step itself.
    """
    names = ["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "SGD"]
    if type(optimizer) not in [getattr(torch.optim, name) for name in names] or "_init_group" in vars(optimizer):
        return
    owner: Any = weakref.ref(optimizer)

    def init_group(group: Any, *lists: list[Tensor]) -> Any:
        result = type(owner())._init_group(owner(), group, *lists)
        if isinstance(owner(), torch.optim.SGD) and group["momentum"]:
            if any(buffer is None for buffer in lists[-1]):
                return result
            # It stores the buffers in its state again, under the tensors in the first list.
            stepped.extend(map(local, lists[0]))
        for tensors in lists:
            tensors[:] = map(local, tensors)
        return result

    def drop_stepped(*_: Any) -> None:
        while stepped:
            owner().state.pop(stepped.pop(), None)

    stepped: list[Tensor] = []
    vars(optimizer)["_init_group"] = init_group
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks[-1] = drop_stepped
    hooks.move_to_end(-1, last=False)


def allow_foreach(cls: Any) -> None:
    """Let optimizers and clipping take their `foreach` path for this subclass, as they do for DTensor."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)


def all_gather(*args: Any, **kwargs: Any) -> Any:
    """This and `reduce_scatter` have new names in later versions."""
    dist = torch.distributed
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(*args, **kwargs)


def reduce_scatter(*args: Any, **kwargs: Any) -> Any:
    dist = torch.distributed
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(*args, **kwargs)


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is running."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def batch_statistics(x: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, in the dtype of `like`."""
    if type(x) is Tensor and x.dtype == like.dtype:  # it is several times as fast, and has no fake kernel
        return torch.batch_norm_update_stats(x, None, None, 0)
    return torch.var_mean(x.to(like.dtype), [0, *range(2, x.ndim)], correction=0)[::-1]


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspend the `torch.func` transforms and the forward-mode AD that are running."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    no_hooks = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    torch._C._autograd._saved_tensors_hooks_enable()
    try:
        with temporarily_clear_interpreter_stack(), mock.patch.object(torch.autograd.forward_ad, "_current_level", -1):
            yield
    finally:
        if no_hooks is not None:
            torch._C._autograd._saved_tensors_hooks_disable(no_hooks)


def outside_any_transform() -> contextlib.AbstractContextManager[None]:
    """As `outside_transforms`, and free where none is running."""
    return outside_transforms() if is_transforming() else contextlib.nullcontext()


def present_value(symbol: Any) -> Any:
    """A symbolic number in the call that is being captured. It puts no condition on the graph."""
    return symbol.node.hint


def is_in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def layers_of(tensor: Tensor) -> list[Tensor]:
    """A tensor as each running transform sees it, the innermost first. The last is the plain one."""
    layers = [tensor]
    while torch._C._functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(torch._C._functorch.get_unwrapped(layers[-1]))
    return layers


def is_vmapped(tensor: Tensor) -> bool:
    return any(map(torch._C._functorch.is_batchedtensor, layers_of(tensor)))


def intercept_sparse_adam(wrap: Callable[[Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Replace the function behind SparseAdam's step with `wrap(function)`."""
    from torch.optim import _functional

    return mock.patch.object(_functional, "sparse_adam", wrap(_functional.sparse_adam))


def step_sparse_adam_on_local_tensors(cls: type[Tensor]) -> None:
    """As `step_on_local_tensors`, for the rest of the process. SparseAdam has no such hook."""

    def on_local_tensors(step: Callable[..., None], *lists: list[Any], **settings: Any) -> None:
        step(*([local_tensor(x) if type(x) is cls else x for x in each] for each in lists), **settings)

    intercept_sparse_adam(lambda step: functools.partial(on_local_tensors, step)).__enter__()


def sparse_parts(x: Tensor) -> tuple[Tensor, ...]:
    """The plain tensors that a sparse one is stored in: its indices, and last its values."""
    if x.is_sparse:
        return x._indices(), x._values()
    by_rows = x.layout in (torch.sparse_csr, torch.sparse_bsr)
    return *((x.crow_indices(), x.col_indices()) if by_rows else (x.ccol_indices(), x.row_indices())), x.values()


def num_stored(x: Tensor) -> int:
    """How many entries a sparse tensor holds."""
    with real_tensors():
        return x._nnz()


def spelt_out(op: OpOverload) -> Callable[..., Any]:
    """torch's own definition of `op` by other operators. Its table is slow to import, so that waits for the call."""

    def run(*args: Any, **kwargs: Any) -> Any:
        from torch._decomp import decomposition_table

        return decomposition_table[op](*args, **kwargs)

    return run


def python_code_of(op: OpOverload, device_type: str) -> Callable[..., Any] | None:
    """What a `custom_op` runs on this device, or else torch's definition of `op` by other operators."""
    from torch._decomp import decomposition_table
    from torch._library.custom_ops import OPDEFS

    if (custom := OPDEFS.get(op.name())) is None:
        return decomposition_table.get(op)
    return custom._backend_fns.get(device_type) or custom._backend_fns.get(None)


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
