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
from torch.fx import Graph, GraphModule, Interpreter

from autopar._torch import tree_leaves
from autopar.capture.program import Call, capture
from autopar.capture.tracer import Setting
from autopar.errors import OptionError
from autopar.ir.graph import is_operator, operands, result_types, type_of
from autopar.ir.layout import gradient_layout
from autopar.passes.lower.local_call import Rank
from autopar.passes.partition.partitioner import Partitioner
from autopar.passes.simplify.normalize import normalize
from autopar.rules import RULES, factors_of, keeps_whole
from autopar.rules.rule import Rule, bind
from autopar.runtime.comm.world import World
from autopar.runtime.step import Step
from autopar.search.problem import Constraints
from autopar.search.propagate import Analysis, FactorSplit
from autopar.search.shardings import combine, is_runnable, split_choice, unsplit_choices
from autopar.search.solve import Solution

CPU = torch.device("cpu")


def traced(name):
    torch.manual_seed(0)
    function, *specs = SAMPLES[name]
    args = arguments(specs)
    program = capture(torch.nn.Module(), function, Call(args, {}), Setting(torch.nn.Module(), CPU, keeps_whole))
    normalize(program.graph, CPU)
    return function, args, program


def run(program, args):
    interpreter = Interpreter(GraphModule({}, program.graph), garbage_collect_values=False)
    return interpreter.run(*args, *program.constants)[: program.num_results], interpreter.env


def gradients(outputs, upstream, inputs):
    pairs = [(out, grad) for out, grad in zip(outputs, upstream, strict=True) if out.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    return (
        torch.autograd.grad([p[0] for p in pairs], wanted, [p[1] for p in pairs], allow_unused=True)
        if pairs and wanted
        else []
    )


def all_shardings(node, mesh, limit):
    readings = factors_of(node)
    choices = unsplit_choices(node, readings)
    for reading, factors in enumerate(readings):
        for name, size in factors.sizes.items():
            for outer, inner in itertools.product((1, 2), (1, 2, 3)):
                allowed = name not in factors.whole and (outer == 1 or name not in factors.rule.ranged)
                if allowed and size % (outer * inner) == 0 and size > outer * inner:
                    choices.append(split_choice(node, factors, FactorSplit(reading, name, outer, inner)))
    found = [o for o in map(combine, itertools.product(choices, repeat=len(mesh))) if is_runnable(o, readings, mesh)]
    return random.Random(0).sample(found, min(limit, len(found)))


def local_operator(world, node, sharding):
    """The code that the compiler writes for this operator alone, with operands and results left as they lie."""
    graph = Graph()
    inputs = [graph.placeholder(f"x{number}") for number in range(len(operands(node)))]
    for new, old, layout in zip(inputs, operands(node), sharding.operands, strict=True):
        new.meta = {"type": type_of(old), "role": "input", "name": new.name, "module": "", "layout": layout}
    remaining = iter(inputs)
    alone = graph.node_copy(node, lambda _: next(remaining))
    graph.output([])
    writer = Partitioner(
        Analysis(graph),
        Solution({alone.name: sharding}, {}, {}, 0),
        Rank(world.mesh, world.coordinate, CPU),
        Constraints(world.mesh, (), ()),
    )
    writer.analysis.searched.add(alone)
    writer.write([], [alone])
    writer.graph.output_node().args = (next(n for n in writer.graph.nodes if n.meta.get("origin") is alone),)
    return GraphModule({}, writer.graph)


def check_operator(world, node, values, limit):
    wholes = [values[x].detach().clone().requires_grad_(type_of(x).requires_grad) for x in operands(node)]
    remaining = iter(wholes)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda _: next(remaining))
    expected = tree_leaves(node.target(*args, **kwargs))
    upstream = [torch.randn_like(out) if out.requires_grad else None for out in expected]
    tolerance = 1e-5 if any(x.dtype == torch.float32 for x in (*wholes, *expected)) else 1e-9
    expected_grads = gradients(expected, upstream, wholes)
    for sharding in all_shardings(node, world.mesh, limit):
        what = f"{node.format_node()} under {sharding}"
        parts = [part_of(world, x.detach(), layout) for x, layout in zip(wholes, sharding.operands, strict=True)]
        parts = [part.requires_grad_(x.requires_grad) for part, x in zip(parts, wholes, strict=True)]
        outputs = tree_leaves(local_operator(world, node, sharding)(Step(world), *parts))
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
                    assert_laid_out(world, grad, reference, gradient_layout(layout), f"a gradient of {what}", tolerance)


def check_samples(mesh, limit):
    world = World(init_device_mesh("cpu", mesh))
    for name in SAMPLES:
        _, args, program = traced(name)
        values = run(program, args)[1]
        for node in program.graph.nodes:
            if is_operator(node) and factors_of(node):
                check_operator(world, node, values, limit)


@pytest.mark.parametrize(("mesh", "limit"), [((3,), 100), slow((2, 2), 8), slow((2, 2), 1000)], ids=str)
def test_every_way_to_split_matches_the_real_operator(mesh, limit):
    on_ranks(math.prod(mesh), check_samples, mesh, limit, timeout=550)


def test_the_samples_use_every_rule():
    used = {
        node.target
        for name in SAMPLES
        for node in traced(name)[2].graph.nodes
        if is_operator(node) and factors_of(node)
    }
    assert RULES.keys() - used == set()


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
            assert_close(ours, theirs, name, floor=1, tolerance=1e-9)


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
