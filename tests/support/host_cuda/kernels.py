"""Operators that only CUDA has, or whose CUDA kernels take more than the CPU's."""

import collections
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from host_cuda.native import host_view, use

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
launches = collections.Counter()  # of the kernels that are written in Python, by name


class OnHost:
    """A result that a CUDA kernel leaves on the host."""

    def __init__(self, x):
        self.x = x


def require(holds, message):
    if not holds:
        raise RuntimeError(message)


def _result(x, device, name):
    if isinstance(x, OnHost):
        return x.x
    made = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
    use(made, name, writes=True)
    host_view(made, writes=True).copy_(x)
    return made


def as_kernel(function):
    """Makes a function of CPU tensors one of CUDA tensors. The allocator counts its results, and nothing within it."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        name, tensors = function.__name__, [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors if x.ndim or x.is_cuda}
        require(len(devices) == 1, f"Expected all tensors to be on the same device, but found {devices} in {name}")
        launches[name] += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for x in tensors:
                use(x, name)
            args, kwargs = tree_map_only(torch.Tensor, host_view, (args, kwargs))
            results = function(*args, **kwargs)
            return tree_map_only(
                (torch.Tensor, OnHost), functools.partial(_result, device=next(iter(devices)), name=name), results
            )

    return run


def register(name, function, key="CUDA", library=_library):
    with warnings.catch_warnings(action="ignore"):
        library.impl(name, function, key)


def kernel(function):
    """Registers it for the operator of its name. The function itself stays one of CPU tensors."""
    register(function.__name__, as_kernel(function))
    return function


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


@kernel
def _fused_rms_norm(x, shape, weight, eps):
    require(weight is None or weight.dtype == x.dtype, "rms_norm: the weight has another dtype than the input")
    wide, dims = _wide(x), [*range(-len(shape), 0)]
    scale = (wide.square().mean(dims, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype).contiguous(), scale


@kernel
def _fused_rms_norm_backward(grad, x, shape, scale, weight, wanted):
    require(grad.dtype == x.dtype, "rms_norm: the gradient has another dtype than the input")
    normed, weighed = x * scale, _wide(grad) * (1 if weight is None else weight)
    along = (weighed * normed).mean([*range(-len(shape), 0)], keepdim=True)
    grads = (weighed - normed * along) * scale, (grad * normed).reshape(-1, *shape).sum(0)
    return tuple(each.to(x.dtype).contiguous() if flag else None for each, flag in zip(grads, wanted, strict=True))


@kernel
def _softmax(x, dim, widens):
    return (x.float() if widens else x).softmax(dim)


@kernel
def _log_softmax(x, dim, widens):
    return (x.float() if widens else x).log_softmax(dim)


@kernel
def _softmax_backward_data(grad, result, dim, dtype):
    return aten._softmax_backward_data(grad, result, dim, grad.dtype).to(dtype)


@kernel
def _log_softmax_backward_data(grad, result, dim, dtype):
    return aten._log_softmax_backward_data(grad, result, dim, grad.dtype).to(dtype)


@kernel
def histc(x, bins=100, min=0, max=0):
    if min == max:
        torch.cuda.current_stream().synchronize()  # to read the range
    return x.double().histc(bins, min, max).to(x.dtype)


@kernel
def _grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """As in native/cuda/GroupedBlas.cpp. Without the grouped kernel, torch reads the offsets and loops on the host."""
    if offs is not None and not (a.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)):
        torch.cuda.current_stream().synchronize()
    return aten._grouped_mm(a, b, offs, bias, out_dtype)


@as_kernel
def _widening_product(a, b, dtype):
    require(a.dtype == b.dtype and dtype in (a.dtype, torch.float32), "out_dtype must be the inputs' or fp32")
    return (a.float() @ b.float()).to(dtype)


def _widening_addmm(x, a, b, dtype, *, beta=1, alpha=1):
    return (beta * x + alpha * _widening_product(a, b, dtype)).to(dtype)


register("_efficientzerotensor", torch.zeros)  # the CPU's has no memory to adopt
for _name in ("cudnn_ctc_loss", "cudnn_ctc_loss.Tensor", "miopen_ctc_loss", "miopen_ctc_loss.Tensor"):
    register(f"_use_{_name}", lambda *args: False)
register("mm.dtype", _widening_product)
register("bmm.dtype", _widening_product)
register("addmm.dtype", _widening_addmm)
register("addmm.dtype_out", lambda *args, out, **factors: out.copy_(_widening_addmm(*args, **factors)))


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    gates = from_input + from_state + (0 if input_bias is None else input_bias + state_bias)
    admit, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates.detach()


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    ours = (from_input if input_bias is None else from_input + input_bias).chunk(3, 1)
    theirs = (from_state if state_bias is None else from_state + state_bias).chunk(3, 1)
    reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    new = (ours[2] + reset * theirs[2]).tanh()
    return new + keep * (state - new), state.new_empty(len(state), 5 * state.shape[1])


# torch's recurrent layers take these where there is no cuDNN. Autograd differentiates their operators.
for _key in ("CUDA", "AutogradCUDA"):
    register("_thnn_fused_lstm_cell", _lstm_cell, _key)
    register("_thnn_fused_gru_cell", _gru_cell, _key)
