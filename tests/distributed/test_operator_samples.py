"""torch's own samples of its operators, run on sharded parameters: one device's result, or an AutoparError.

`pytest -m sweep -s` on this file prints the counts in docs/limits.md.
"""

import collections
import itertools
import warnings

import pytest
import torch
from harness import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_leaves, tree_map

import autopar
from autopar import AutoparError
from autopar.engine.engine import engine_of
from autopar.ir.layout import Split
from autopar.runtime.params.shards import own_part
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.params.tensor import laid_out, layout_of

SAMPLES = 3  # of each operator
# These return memory that nothing has set.
UNDEFINED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# How many samples of each operator are refused, on the torch of constraints.txt. These numbers may only go down.
REFUSED = {"addbmm_": 2, "nn.functional.dropout3d_": 1, "as_strided_": 5, "squeeze_": 4, "unsqueeze_": 2, "t_": 2}
REFUSED |= {"transpose_": 3, "resize_": 1, "resize__": 1, "resize_as_": 1, "resize_as__": 1}


def layouts():
    """A world, and the layouts to try for a tensor: by rows, by columns, fused, and on one stage of a pipeline."""
    build = lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))  # noqa: E731
    staged = autopar.autoparallelize(build(), (2,), (torch.ones(4, 4),), strategy="pipeline")
    assert staged[1].weight.placements == (Shard(0),)

    def choices(x):
        fused = [(Split(0, 2),)] if len(x) and len(x) % 4 == 0 else []
        return [*fused, (Split(0),), (Split(x.ndim - 1),), layout_of(staged[1].weight)]

    return engine_of(staged).world, choices


def outcome(function, sample, convert):
    """The results, the operands afterwards, and their gradients."""
    converted = {}

    def once(x):
        is_dense = torch.is_tensor(x) and x.layout is torch.strided
        return (
            converted.setdefault(id(x), convert(x)) if is_dense and id(x) not in converted else converted.get(id(x), x)
        )

    first, args, kwargs = tree_map(once, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    results = tree_leaves(function(first, *args, **kwargs))
    dense = [x for x in results if torch.is_tensor(x) and x.layout is torch.strided]
    if terms := [(x * x).real.sum() if x.is_complex() else (x * x).sum() for x in dense if x.requires_grad]:
        sum(terms).backward()
    found = [*results, *converted.values(), *(x.grad for x in converted.values() if x.is_leaf)]
    return [x.full_tensor().detach() if isinstance(x, DTensor) else x for x in found]


def sweep(every, start):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    (world, choices), turn = layouts(), itertools.count()
    counts, refused, faults = collections.Counter(), collections.Counter(), []

    def plain(x):
        return x.detach().clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)

    def sharded(x):
        if not x.ndim or not x.is_floating_point():
            return plain(x)
        options = choices(x)
        layout = options[next(turn) % len(options)]
        part = own_part(world, plain(x).detach(), layout)
        return nn.Parameter(laid_out(ParameterStore(world), part.contiguous(), layout, x.shape), x.requires_grad)

    for op in [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and op.name not in UNDEFINED][
        start::every
    ]:
        counts["operators"] += 1
        for function, in_place in ((op.op, False), (op.inplace_variant, True)):
            with_grad = not in_place and torch.float32 in op.supported_backward_dtypes("cpu") and op.supports_autograd
            torch.manual_seed(0)
            samples = [*op.sample_inputs("cpu", torch.float32, requires_grad=with_grad)] if function else []
            for sample in samples[:: -(len(samples) // SAMPLES or 1)][:SAMPLES]:
                try:
                    expected = outcome(function, sample, plain)
                except Exception:
                    continue
                try:
                    actual = outcome(function, sample, sharded)
                    for a, b in zip(actual, expected, strict=True):
                        if torch.is_tensor(b) or isinstance(b, float):
                            torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4, equal_nan=True)
                        else:
                            assert a == b
                    counts["equal"] += 1
                except AutoparError:
                    refused[op.name + "_" * in_place] += 1
                except Exception as error:
                    faults.append(f"{op.name}.{op.variant_test_name}{'_' * in_place}: {error!r:.200}")
    return counts, refused, faults


@pytest.mark.parametrize("every", [40, pytest.param(1, marks=pytest.mark.sweep)])
def test_operators_on_sharded_parameters(every):
    counts, refused, faults = on_ranks(2, sweep, every, 0, timeout=550)[0]
    print(dict(counts), f"{refused.total()} refused:", dict(refused))
    assert not refused - collections.Counter(REFUSED), "more samples are refused than before"
    assert not faults, "\n".join(faults)
    assert counts["equal"] > 2 * counts["operators"]
