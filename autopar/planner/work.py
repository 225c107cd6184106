"""What one step gets done, from which a plan's throughput and MFU follow."""

from __future__ import annotations

import collections

from autopar.ir.graph import result_types, role_of, type_of
from autopar.plans.contents import Work
from autopar.search.captured import Captured
from autopar.search.prices import model_flops


def work_of(dense: Captured, solved: Captured, uses_tf32: bool) -> Work:
    """`solved` is `dense` or its packed form. The first input counts as tokens if it holds rows of integers."""
    inputs = [type_of(x) for x in dense.analysis.placeholders if role_of(x) == "input" and x.users]
    first = next((kind for kind in inputs if kind.ndim), None)
    has_tokens = first is not None and first.ndim == 2 and not first.is_floating
    count = 0 if first is None else first.numel if has_tokens else first.shape[0]
    analysis, by_dtype = solved.analysis, collections.Counter[str]()
    for node in dict.fromkeys(map(analysis.fold, analysis.operators)):
        if analysis.kind(node) == "matmul":
            dtype = str(result_types(node)[0].dtype).removeprefix("torch.")
            by_dtype[dtype] += round(analysis.readings[node][0].flops) * analysis.fold.count(node)
    precision = max(by_dtype, key=by_dtype.__getitem__, default="")
    precision = "tf32" if precision == "float32" and uses_tf32 else precision
    return Work(count, "tokens" if has_tokens else "samples", model_flops(solved), precision)
