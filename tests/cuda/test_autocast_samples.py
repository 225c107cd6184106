"""torch's own samples of its operators under CUDA's autocast: a parallel model gives the unwrapped one's dtypes."""

import itertools
import warnings

import pytest
import torch
from harness import on_ranks, slow
from models import Lambda
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import autopar

pytestmark = pytest.mark.cuda
SAMPLES, PARTS = 2, 4


def dtypes_of(result):
    return [x.dtype for x in tree_leaves(result) if torch.is_tensor(x)]


def difference(function, args, kwargs, dtype):
    """None if the unwrapped call fails, or else the two lists of dtypes if they differ."""

    def call(model):
        copies = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        with torch.autocast("cuda", dtype):
            return dtypes_of(model(*copies))

    build = lambda: Lambda(lambda args, kwargs: function(*args, **kwargs))  # noqa: E731
    try:
        expected = call(build())
    except Exception:
        return None
    try:
        actual = call(autopar.autoparallelize(build(), hardware="h100"))
    except Exception as error:
        actual = repr(error)[:200]
    return () if actual == expected else (actual, expected)


def sweep(part):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    count, faults = 0, []
    # The stand-in has the CPU's kernel for this one, whose statistics are in 16 bits. CUDA's are in fp32.
    ops = [op for op in op_db if "native_batch_norm" not in op.name]
    for op, dtype in itertools.product(ops[part::PARTS], (torch.bfloat16, torch.float32)):
        try:
            samples = [*itertools.islice(op.sample_inputs("cuda", dtype), 24)]
        except Exception:
            continue
        for sample in samples[:: max(len(samples) // SAMPLES, 1)][-SAMPLES:]:
            found = difference(op.op, (sample.input, *sample.args), sample.kwargs, torch.bfloat16)
            count += found is not None
            faults += [(op.name, op.variant_test_name, dtype, *found)] if found else []
    return count, faults


@pytest.mark.parametrize("part", [slow(part) for part in range(PARTS)])
def test_every_operator_gives_the_unwrapped_dtypes(part):
    ((count, faults),) = on_ranks(1, sweep, part, timeout=550)
    print(f"\n{count} samples")
    assert count > 400 and not faults, "\n".join(map(str, faults))


def test_operators_that_autocast_reaches_only_inside():
    def check():
        x, labels = torch.randn(4, 6, device="cuda").half(), torch.arange(4, device="cuda")
        rnn = nn.GRU(6, 4).cuda()
        for function, args in [
            (F.cross_entropy, (x, labels)),
            (lambda x, y: F.cross_entropy(x, y, reduction="none"), (x, x.softmax(1))),
            (F.nll_loss, (x, labels)),
            (lambda x: F.interpolate(x, scale_factor=2), (x[None],)),
            (lambda x: F.cosine_similarity(x, x.flip(0)), (x,)),
            (rnn, (x.float(),)),
            (torch.pinverse, (x.float(),)),
            (lambda x: x.abs().add(2).mvlgamma(2), (x,)),
            (torch.ldexp, (x, x)),
            (torch.tensor_split, (x, torch.tensor([1, 3]))),
            (lambda x, lengths: nn.utils.rnn.pack_padded_sequence(x, lengths).data, (x, torch.full((6,), 3))),
        ]:
            assert difference(function, args, {}, torch.float16) == (), function

    on_ranks(1, check)
