"""Those of torch's own operator samples that treat each row of the first dimension by itself."""

import itertools
import warnings

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

# These trust their pivots, and write out of bounds when an unbatched sample's rows are repeated.
UNSAFE = {"lu_unpack", "lu_solve", "linalg.lu_solve", "linalg.ldl_solve"}
# These do not check the length of their statistics. `nn.functional.batch_norm` covers them.
UNCHECKED = {"native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"}
RANDOM = {"svd_lowrank", "pca_lowrank"}  # they seem not to be, since their samples set the seed
OPERATORS = {info.full_name: info for info in op_db}
ROWS = 4


class Sample(nn.Module):
    """An operator that comes after a weight, so that its operands are activations. The other tensors are buffers."""

    def __init__(self, info, sample, batched):
        super().__init__()
        self.function = info.op
        self.arguments = sample.input, sample.args, sample.kwargs
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))
        tensors = tensors_in(self.arguments)
        self.rows = [_distinct_rows(x.detach()) for x in tensors if id(x) in batched]
        self.takes_gradient = [x.requires_grad or not at for at, x in enumerate(x for x in tensors if id(x) in batched)]
        self.batched = [id(x) in batched for x in tensors]

    def forward(self, *rows):
        scaled = (
            x * self.scale.to(x.dtype) if wants else x for x, wants in zip(rows, self.takes_gradient, strict=True)
        )
        flags = iter(self.batched)
        first, args, kwargs = tree_map_only(
            torch.Tensor, lambda x: next(scaled) if next(flags) else x.detach().clone(), self.arguments
        )
        return tensors_in(self.function(first, *args, **kwargs))


def _distinct_rows(x):
    """Shrinking a row keeps it in most operators' domains, and a matrix positive definite."""
    rows = x[torch.arange(ROWS) % len(x)]
    factors = torch.linspace(1, 0.9, ROWS).view(-1, *[1] * (x.ndim - 1))
    return (rows * factors).to(x.dtype) if x.is_floating_point() or x.is_complex() else rows


def tensors_in(nest):
    return [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor)]


def _treats_rows_alone(model):
    """Each part of the rows gives its part of the results, wherever it stands in the batch."""
    try:
        whole = model(*model.rows)
        for chosen in ([0, 1], [2, 3], [3, 0, 1]):
            for part, result in zip(model(*(x[chosen] for x in model.rows)), whole, strict=True):
                assert len(result) == ROWS and result.numel() and result.layout is torch.strided
                torch.testing.assert_close(part, result[chosen], equal_nan=True)
    except Exception:
        return False
    return bool(whole)


def row_samples(name, limit):
    """Up to `limit` models. The tensors that are as long as the first one hold rows, or else just the first."""
    info = OPERATORS[name]
    supported = info.supported_dtypes("cpu")
    dtype = next((x for x in (torch.float64, torch.complex128, torch.int64, torch.float32) if x in supported), None)
    if dtype is None or name in UNCHECKED | RANDOM or "empty" in name:
        return []
    torch.manual_seed(0)
    needs_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu") - {torch.int64}
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for sample in itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=needs_gradient), 400):
            tensors = tensors_in((sample.input, sample.args, sample.kwargs))
            if not tensors or not tensors[0].ndim or not len(tensors[0]):
                continue
            if any(x.layout is not torch.strided or not x.numel() for x in tensors):
                continue
            if name in UNSAFE and any(x.ndim < 3 - (not x.is_floating_point()) for x in tensors):
                continue
            alike = [x for x in tensors if x.ndim and len(x) == len(tensors[0])]
            same_rank = [x for x in alike if x.ndim == tensors[0].ndim]
            # Samples of other ranks and with other kinds of arguments tend to take other paths.
            key = tuple(x.ndim for x in tensors), len(sample.args), repr(sorted(sample.kwargs))
            for batched in (alike, same_rank, tensors[:1]) if key not in found else ():
                if _treats_rows_alone(model := Sample(info, sample, {id(x) for x in batched})):
                    found[key] = model
                    break
    models = [*found.values()]
    return models[:: max(1, len(models) // limit)][:limit]
