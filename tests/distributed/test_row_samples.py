"""Every operator of torch's own list that treats rows alone does half of the work on each of two ranks under `dp`.

`pytest -m sweep -s` on this file prints the counts in docs/limits.md.
"""

import copy
import warnings

import pytest
import torch
from harness import assert_close, on_ranks
from torch.utils._python_dispatch import TorchDispatchMode

import autopar

# Each of these gathers its rows, or runs in Python. docs/models.md says why.
EXCEPTIONS = {"combinations", "linalg.lstsq", "linalg.lstsq.grad_oriented", "nn.functional.one_hot"}
EXCEPTIONS |= {"unique", "unique_consecutive", "nn.functional.linear_cross_entropy.chunked_none"}
# These give, or compute on the way, something small that does not depend on the rows.
EXCEPTIONS |= {"full_like", "ones_like", "zeros_like", "isreal", "linalg.multi_dot"}
EXCEPTIONS |= {"meshgrid.list_of_tensors", "meshgrid.variadic_tensors", "nn.functional.gaussian_nll_loss"}
# These work along the first dimension, and have a sample that happens to leave every row where it is.
EXCEPTIONS |= {"index_add", "index_reduce.amax", "masked_scatter", "roll", "slice_scatter"}


class Gathered(TorchDispatchMode):
    """Notes the floating-point entries that this rank receives from the other."""

    entries = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d" and "recv" in op.name() and args[0][0].dtype not in (torch.int32, torch.uint8):
            self.entries += args[0][0].numel()
        return op(*args, **(kwargs or {}))


def backward(outputs):
    """Each row gets another gradient."""
    ends = [x for x in outputs if x.requires_grad]
    torch.autograd.backward(ends, [(torch.ones_like(x) + x.detach().nan_to_num().sin()) for x in ends])


def is_split(reference):
    """Raises if a number differs. Split means that a rank makes its own two rows, and receives nothing on the way."""
    model = autopar.autoparallelize(copy.deepcopy(reference), strategy="dp", outputs="sharded")
    model(*reference.rows)
    with Gathered() as gathered:
        outputs = model(*reference.rows)
    halves = all(len(x.to_local()) == 2 for x in outputs if type(x) is not torch.Tensor)
    # DTensor's own gather takes only gloo's dtypes.
    outputs = [
        x.long().full_tensor().to(x.dtype) if x.dtype in (torch.int16, torch.uint64) else x.full_tensor()
        for x in outputs
    ]
    expected = reference(*reference.rows)
    torch.testing.assert_close(outputs, expected, equal_nan=True)
    try:
        backward(expected)
    except RuntimeError:  # such as a loss that depends on the phase of eigenvectors
        pass
    else:
        backward(outputs)
        if reference.scale.grad and reference.scale.grad.isfinite():
            assert_close(model.scale.grad, reference.scale.grad, "the gradient", floor=1)
    return halves and not gathered.entries and not autopar.get_plan(model).breaks


def sweep(names, limit):
    from row_samples import OPERATORS, row_samples

    found = {}
    for name in names or OPERATORS:
        with warnings.catch_warnings(action="ignore"):
            try:
                found[name] = [is_split(model) for model in row_samples(name, limit)]
            except Exception as error:
                found[name] = [repr(error)[:200]]
    return {name: results for name, results in found.items() if results}


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_operators_that_treat_rows_alone_are_split():
    found, _ = on_ranks(2, sweep, None, 3, timeout=1800)
    unsplit = {name for name, results in found.items() if not all(results)}
    print(f"\n{len(found)} operators, {sum(map(len, found.values()))} samples. Not split: {sorted(unsplit)}")
    errors = [f"{name}: {x}" for name, results in found.items() for x in results if isinstance(x, str)]
    assert not errors, "\n".join(errors)
    assert len(found) > 500 and unsplit == EXCEPTIONS
