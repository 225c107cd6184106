"""Every rule against the real operator: each way to split it, on real ranks, forward and backward."""

import copy
import itertools
import math
import random

import pytest
import torch
from geometry import assert_laid_out, part_of
from harness import assert_close, on_ranks, slow
from samples import SAMPLES, arguments
from torch.distributed.device_mesh import init_device_mesh
from torch.fx import Graph, Interpreter

from autopar import _torch
from autopar._torch import is_composite, overloads_of, tree_leaves
from autopar.capture.arguments.call import Call
from autopar.capture.builder import Setting
from autopar.capture.operators.kernels import KERNELS
from autopar.capture.operators.rewrites import SPELLINGS
from autopar.capture.program import capture
from autopar.errors import OptionError
from autopar.ir.graph import TensorType, emit, is_operator, operands, result_types
from autopar.ir.layout import gradient_layout
from autopar.ir.operators import FactorSplit, Signature
from autopar.passes.lower.binder import Rank, Share
from autopar.passes.manager import SIMPLIFY, run_passes
from autopar.passes.simplify.normalize import REWRITES
from autopar.rules import RULES, factors_of, keeps_whole
from autopar.rules.algorithm import Site
from autopar.rules.registry import entry_for
from autopar.rules.rule import Rule, bind
from autopar.runtime.comm.world import World
from autopar.runtime.kernels import bags, fused, head, ops, packed, scores, vocabulary
from autopar.runtime.kernels.flex import flex_attention
from autopar.runtime.kernels.float8 import float8_linear
from autopar.runtime.kernels.packed_attention import packed_attention
from autopar.runtime.step import Step
from autopar.search.shardings import by_algorithms, combine, is_runnable, split_choice, unsplit_choices

CPU, aten = torch.device("cpu"), torch.ops.aten
GPU_ONLY = aten._thnn_fused_lstm_cell.default, aten._thnn_fused_gru_cell.default, aten.cudnn_grid_sampler.default
# These make a tensor from nothing, give a number, or relate all entries to one another.
WITHOUT_RULE = ["arange.start_step", "empty_strided.default", "rand.default", "randn.default", "randperm.default"]
WITHOUT_RULE += ["scalar_tensor.default", "_local_scalar_dense.default", "nonzero.default", "_pdist_forward.default"]
WITHOUT_RULE += ["resize_.default"]  # and this one changes its storage


def traced(name):
    torch.manual_seed(0)
    function, *specs = SAMPLES[name]
    args = arguments(specs)
    setting = Setting(torch.nn.Module(), CPU, keeps_whole)
    program = capture(setting.root, function, Call(args, {}), setting)
    run_passes(SIMPLIFY, program.graph, setting)
    return function, args, program


def run(program, args):
    interpreter = Interpreter(torch.nn.Module(), garbage_collect_values=False, graph=program.graph)
    return interpreter.run(*args, *program.constants)[: program.num_results], interpreter.env


def gradients(outputs, upstream, inputs):
    pairs = [(out, grad) for out, grad in zip(outputs, upstream, strict=True) if out.requires_grad and grad is not None]
    wanted = [x for x in inputs if x.requires_grad]
    return (
        torch.autograd.grad([p[0] for p in pairs], wanted, [p[1].clone() for p in pairs], allow_unused=True)
        if pairs and wanted
        else []
    )


def all_shardings(node, mesh, limit):
    readings = factors_of(Signature.of(node))
    choices = unsplit_choices(Signature.of(node), readings)
    for reading, factors in enumerate(readings):
        for name, size in factors.sizes.items():
            for outer, inner in itertools.product((1, 2), (1, 2, 3)):
                allowed = name not in factors.whole and (outer == 1 or name not in factors.rule.ranged)
                allowed &= outer == inner == 1 or name not in factors.windows
                if allowed and size % (outer * inner) == 0 and size > outer * inner:
                    choices.append(split_choice(Signature.of(node), factors, FactorSplit(reading, name, outer, inner)))
    plain = [o for o in map(combine, itertools.product(choices, repeat=len(mesh))) if is_runnable(o, readings, mesh)]
    found = []
    for each in plain:
        factors = readings[each.reading]
        slides = not factors.windows.isdisjoint(each.factors)
        offered = by_algorithms(each, Site(Signature.of(node), factors, (), mesh))
        found += (
            offered if slides else [each, *(x for x in offered if x.method == "needed rows" or "expert" in x.method)]
        )
    return random.Random(0).sample(found, min(limit, len(found)))


def check_operator(world, node, values, limit):
    # A value's type may say that it needs a gradient where torch gives it none, as for a norm's saved mean.
    wholes = [values[x].detach().clone().requires_grad_(values[x].requires_grad) for x in operands(node)]
    remaining = iter(wholes)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda _: next(remaining))
    expected = tree_leaves(node.target(*args, **kwargs))
    # Some results have no derivative, and an idle rank's stand-in does not know which.
    upstream = [torch.randn_like(out) if out.requires_grad else None for out in expected]
    tolerance = 1e-5 if any(x.dtype == torch.float32 for x in (*wholes, *expected)) else 1e-9
    expected_grads = gradients(expected, upstream, wholes)
    for sharding in all_shardings(node, world.mesh, limit):
        what = f"{node.format_node()} under {sharding}"
        parts = [part_of(world, x.detach(), layout) for x, layout in zip(wholes, sharding.operands, strict=True)]
        parts = [part.requires_grad_(x.requires_grad) for part, x in zip(parts, wholes, strict=True)]
        op, rank = Signature.of(node), Rank(world.mesh, world.coordinate, CPU)
        with torch.random.fork_rng(devices=[]):  # uneven shards draw unequal amounts
            outputs = tree_leaves(Share(op, factors_of(op), sharding, rank).call()(Step(world), "", *parts))
        for out, reference, layout in zip(outputs, expected, sharding.results, strict=True):
            assert_laid_out(world, out, reference, layout, what, tolerance)
        grads = [
            None if grad is None else part_of(world, grad, gradient_layout(layout))
            for grad, layout in zip(upstream, sharding.results, strict=True)
        ]
        if any(result.requires_grad for result in result_types(node)):
            layouts = [layout for x, layout in zip(wholes, sharding.operands, strict=True) if x.requires_grad]
            for grad, reference, layout in zip(gradients(outputs, grads, parts), expected_grads, layouts, strict=False):
                if reference is not None:
                    assert_laid_out(
                        world,
                        grad.to_dense(),
                        reference.to_dense(),
                        gradient_layout(layout),
                        f"a gradient of {what}",
                        tolerance,
                    )


def fused_operators():
    """No capture yields these, so each is written as a node, with the values of its operands."""
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in ((4, 6, 5), (12, 5), (12,))
    )
    labels, classes = torch.arange(24) % 13 - 1, torch.linspace(1, 2, 12, dtype=torch.float64)
    for target, args in [
        (head.head_loss, (x, weight, bias, labels, classes, None, False, 3, -1, 0.1, 12)),
        (head.head_loss, (x[0], weight.T, None, labels[:6], None, classes[:6], True, 2, -1, 0.0, 12)),
        (vocabulary.tied_embedding, (weight, labels.view(4, 6) % 12, 0, 7)),
        (vocabulary.tied_embedding, (weight[:2], labels % 2, 0, -1)),
        (fused.scaled_linear, (x, weight, 0.5)),
        (packed.take, (x, labels[:10, None] % 24, (0, 1), None, 0)),
        (packed.take, (x[:, :1], labels.view(4, 6) % 5 - 1, (0, 1), 0, 0)),
    ]:
        graph, values = Graph(), {}

        def as_node(value, graph=graph, values=values):
            if not isinstance(value, torch.Tensor):
                return value
            node = graph.placeholder(f"x{len(values)}")
            node.meta["type"], values[node] = TensorType(tuple(value.shape), value.dtype, value.requires_grad), value
            return node

        yield emit(graph, target, [*map(as_node, args)], {}, target(*args), {}), values


def check_samples(mesh, limit):
    world, checked = World(init_device_mesh("cpu", mesh)), set()
    for node, values in fused_operators():
        check_operator(world, node, values, limit)
    for name in SAMPLES:
        _, args, program = traced(name)
        values = run(program, args)[1]
        for node in program.graph.nodes:
            # Samples share most of their small operators, and one check of each call is enough.
            if is_operator(node) and factors_of(op := Signature.of(node)) and repr(op) not in checked:
                checked.add(repr(op))
                check_operator(world, node, values, limit)


@pytest.mark.parametrize(("mesh", "limit"), [((3,), 4), slow((3,), 100), slow((2, 2), 8), slow((2, 2), 1000)], ids=str)
def test_every_way_to_split_matches_the_real_operator(mesh, limit):
    on_ranks(math.prod(mesh), check_samples, mesh, limit, timeout=550)


def test_the_samples_use_every_rule():
    used = {
        getattr(node.target, "function", node.target)  # a custom function's rule goes by its class
        for name in SAMPLES
        for node in traced(name)[2].graph.nodes
        if is_operator(node) and factors_of(Signature.of(node))
    }
    # Packed attention needs a batch's arrangement, so test_packing.py and the random programs check its rule.
    # test_tables.py checks the sparse product, and test_derivatives.py what forward mode makes of `no_grad`.
    elsewhere = {packed_attention, bags.sparse_product, ops.without_history}
    elsewhere |= {flex_attention, _torch.varlen_operator(), aten.histc.default}  # test_attention_variants, test_experts
    elsewhere |= {scores.head_scores, float8_linear, packed.move_tokens}  # test_head_scores, _float8, _balancing
    assert RULES.keys() - used == {*elsewhere, *GPU_ONLY, *(node.target for node, _ in fused_operators())}


def test_every_core_operator_has_a_rule_or_is_captured_as_others():
    packets = (getattr(aten, name) for name in dir(aten))
    core = {op for packet in packets for op in overloads_of(packet) if torch.Tag.core in op.tags}
    rewritten = {*SPELLINGS, *KERNELS, *REWRITES}
    left = {str(op) for op in core if entry_for(op) is None and op not in rewritten and not is_composite(op)}
    assert len(core) > 180 and left == {f"aten.{name}" for name in WITHOUT_RULE}, sorted(left)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_normalized_graph_matches_eager_mode(name):
    function, args, program = traced(name)
    twins = copy.deepcopy(args)
    actual, expected = run(program, args)[0], tree_leaves(function(*twins))
    upstream = [torch.randn_like(out) if out.requires_grad else None for out in expected]
    pairs = [*zip(actual, expected, strict=True)]
    pairs += zip(gradients(actual, upstream, args), gradients(expected, upstream, twins), strict=True)
    for ours, theirs in pairs:
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            assert_close(ours.to_dense(), theirs.to_dense(), name, floor=1, tolerance=1e-9)


def check_wrong_rule():
    RULES[torch.ops.aten.abs.default] = Rule("... -> ...", linear=((0,),))
    _, args, program = traced("arithmetic")
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.abs.default)
    with pytest.raises(AssertionError, match="off by"):
        check_operator(World(init_device_mesh("cpu", (2,))), node, run(program, args)[1], 100)


def test_a_wrong_rule_is_caught():
    on_ranks(2, check_wrong_rule)


def test_a_rule_that_does_not_fit_says_why():
    with pytest.raises(OptionError, match=r"\(k\) cannot be 5"):
        bind(Rule("m k, k n -> m n"), [(2, 3), (5, 4)], [(2, 4)])
