"""Each pass and each policy of the scheduler, with the graph before and after. None needs a process group."""

import dataclasses
import math
import textwrap

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import Lambda, llama, text
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import autopar
from autopar.capture.arguments.call import Call
from autopar.capture.builder import Setting
from autopar.capture.program import capture
from autopar.capture.symbols import Symbols, varying
from autopar.cost.hardware import Link
from autopar.cost.presets import PRESETS
from autopar.cost.time import TimeModel
from autopar.ir import nodes as ir
from autopar.ir.graph import is_operator, operands, operator_name
from autopar.ir.operators import AlgorithmUse
from autopar.passes import checks
from autopar.passes.manager import OPTIMIZE, SIMPLIFY
from autopar.passes.optimize.schedule import Schedule
from autopar.passes.optimize.scheduler import POLICIES
from autopar.planner.analyze import Tracing, capture_and_analyze
from autopar.planner.options import Options
from autopar.planner.solutions import graphs_for
from autopar.planner.solve import solve
from autopar.planner.targets import CallKind, make_target
from autopar.rules import RULES, keeps_whole
from autopar.rules.algorithm import Algorithm
from autopar.search.eliminate import Table
from autopar.search.problem import Problem
from autopar.search.solve import search

CPU = torch.device("cpu")
SLOW = dataclasses.replace(PRESETS["cpu"], flops=1e8, inside=Link(1e-4, 1e5), overlap=0.8)
COLUMNS, ROWS, WHOLE = [Shard(0)], [Shard(1)], [Replicate()]


def planned(model, inputs, earlier=None, mesh=(2,), **options):
    """The builder of a model's sharded graph. The sizes that differ from an `earlier` call's are symbols."""
    target, call = make_target(model, [mesh], Options.parse(options), SLOW, CPU), Call(inputs, {})
    likely = [None] * len(call.numbers)
    symbols = earlier and Symbols(call.numbers, varying([Call(earlier, {}).numbers, call.numbers], likely))
    captured = capture_and_analyze(target, model, model.forward, call, Tracing(model, "auto", symbols=symbols))
    return graphs_for(target, captured, solve(target, captured, {}, CallKind.CALL))


def partitioned(builder):
    graph = builder.partition(builder.outputs, builder.captured.analysis.operators)
    graph.unfused = builder.fusions.unfused
    return graph


def body(graph):
    """The printed graph, less its inputs."""
    return "\n".join(str(graph).splitlines()[len(graph.inputs) :])


def around(name, builder):
    """The sharded graph before and after one pass, or one policy of the scheduler."""
    graph = partitioned(builder)
    before, passes = body(graph), {each.run.__name__: each.run for each in OPTIMIZE}
    if name in passes:
        outcomes = passes[name](graph, builder.target)
    else:
        order = Schedule(graph.nodes)
        outcomes = next(each for each in POLICIES if each.__name__ == name)(order, graph, builder.target)
        graph.nodes = order.nodes
    checks.is_well_sharded(graph)
    assert any(outcome.applied for outcome in outcomes)
    return before, body(graph)


def mlp(*layers):
    return Lambda(lambda self, x: self.net(x).sum(), net=nn.Sequential(*layers))


def linear(inputs=4, outputs=4):
    return nn.Linear(inputs, outputs, bias=False)


def head():
    def forward(self, x, labels):
        logits = self.head(x * self.scale)
        return {"loss": F.cross_entropy(logits, labels, reduction="sum"), "logits": logits}

    model = Lambda(forward, scale=nn.Parameter(torch.ones(8)), head=linear(8, 2000))
    earlier, inputs = ((torch.ones(rows, 8), torch.ones(rows, dtype=torch.long)) for rows in (500, 1024))
    return planned(model, inputs, earlier, strategy="1d", pins={"scale": WHOLE, "head.weight": COLUMNS})


def tied():
    model = Lambda(lambda self, ids: F.linear(self.table(ids), self.table.weight).sum(), table=nn.Embedding(10, 4))
    return planned(model, (torch.ones(6, dtype=torch.long),), strategy="dp")


def megatron(**options):
    model = mlp(nn.Sequential(linear(), linear(4, 8), nn.Tanh(), linear(8, 4)))
    pins = {"net.0.0.weight": WHOLE, "net.0.1.weight": COLUMNS, "net.0.3.weight": ROWS}
    return planned(model, (torch.ones(1, 4),), strategy="1d", pins=pins, **options)


def sharded_head():
    model = mlp(linear(), linear(4, 1000))
    return planned(model, (torch.ones(6, 4),), pins={"net.0.weight": WHOLE, "net.1.weight": COLUMNS})


def data_parallel(strategy, **options):
    model = mlp(nn.Sequential(linear(), nn.Tanh(), linear()))
    return planned(model, (torch.ones(6, 4),), (torch.ones(4, 4),), strategy=strategy, **options)


def assert_rewrites(name, builder, before, after):
    assert around(name, builder) == tuple(textwrap.dedent(each).strip() for each in (before, after))


def test_a_head_and_its_loss_become_one_operator():
    before = """
        %0: f32[8] V = reshard %scale (backward all_reduce)
        %1: f32[<s0>, 8] V = mul(%args[0], %0)
        %2: f32[2000, 8] S(0) = reshard %head.weight
        %3: f32[<s0>, 2000] S(1) = linear(%1, %2) in head_loss
        check_indices(%args[1], 2000, -100, In the model, the label)
        %4: f32[<s0>] R = cross_entropy(%3, %args[1], None, -100, 0.0, 2000) in head_loss
        %5: f32[] R = sum(%4) in head_loss
        return %5, %3
    """
    after = """
        %0: f32[8] V = reshard %scale (backward all_reduce)
        %1: f32[<s0>, 8] V = mul(%args[0], %0)
        %2: f32[2000, 8] S(0) = reshard %head.weight
        check_indices(%args[1], 2000, -100, In the model, the label)
        %3: f32[] R = head_loss(%1, %2, None, %args[1], None, None, False, 128, -100, 0.0, 2000)
        %4: f32[<s0>, 2000] S(1) = lazy %1, %2
            %4: f32[<s0>, 2000] S(1) = linear(%1, %2) in head_loss
        return %3, %4
    """
    assert_rewrites("fuse_head_loss", head(), before, after)


def test_a_tied_embedding_hands_its_table_on():
    before = """
        check_indices(%args[0], 10, None, In table, the index)
        %0: f32[10, 4] V = reshard %table.weight (backward all_reduce)
        %1: i64[6] S(0) = reshard %args[0] (slice)
        %2: f32[6, 4] S(0) = embedding(%0, %1) in tied_embedding
        %3: f32[6, 10] S(0) = linear(%2, %0)
        %4: f32[] P = sum(%3)
        %5: f32[] R = reshard %4 (all_reduce)
        return %5
    """
    after = """
        check_indices(%args[0], 10, None, In table, the index)
        %0: f32[10, 4] V = reshard %table.weight (backward all_reduce)
        %1: i64[6] S(0) = reshard %args[0] (slice)
        %2: f32[6, 4] S(0), %3: f32[10, 4] V = tied_embedding(%0, %1, 0, -1)
        %4: f32[6, 10] S(0) = linear(%2, %3)
        %5: f32[] P = sum(%4)
        %6: f32[] R = reshard %5 (all_reduce)
        return %6
    """
    assert_rewrites("tie_embeddings", tied(), before, after)


def test_weight_gradients_go_between_a_start_and_its_wait():
    before = """
        %0: f32[4, 4] R = reshard %net.0.0.weight
        %1: f32[1, 4] R = linear(%args[0], %0)
        %2: f32[1, 4] V = reshard %1 (backward all_reduce)
        %3: f32[8, 4] S(0) = reshard %net.0.1.weight
        %4: f32[1, 8] S(1) = linear(%2, %3)
        %5: f32[1, 8] S(1) = tanh(%4)
        %6: f32[4, 8] S(1) = reshard %net.0.3.weight
        %7: f32[1, 4] P = linear(%5, %6)
        %8: f32[] P = sum(%7)
        %9: f32[] R = reshard %8 (all_reduce)
        return %9
    """
    after = """
        %0: f32[4, 4] R = reshard %net.0.0.weight
        %1: f32[1, 4] R = linear(%args[0], %0)
        %2: f32[8, 4] S(0) = reshard %net.0.1.weight
        %3 = start %1 (backward all_reduce)
        %4 = weight_gradients %2
        %5: f32[1, 4] V = wait %3
        %6: f32[1, 8] S(1) = linears %4, %5, %2
        %7: f32[1, 8] S(1) = tanh(%6)
        %8: f32[4, 8] S(1) = reshard %net.0.3.weight
        %9: f32[1, 4] P = linear(%7, %8)
        %10: f32[] P = sum(%9)
        %11: f32[] R = reshard %10 (all_reduce)
        return %11
    """
    assert_rewrites("cover_activation_gradients", megatron(), before, after)


def test_the_heads_gradient_goes_behind_the_other_parameters_all_reduces():
    before = """
        %0: f32[4, 4] V = reshard %net.0.weight (backward all_reduce)
        %1: f32[6, 4] V = linear(%args[0], %0)
        %2: f32[1000, 4] S(0) = reshard %net.1.weight
        %3: f32[6, 1000] S(1) = linear(%1, %2)
        %4: f32[] P = sum(%3)
        %5: f32[] R = reshard %4 (all_reduce)
        return %5
    """
    after = """
        %0: f32[1000, 4] S(0) = reshard %net.1.weight
        %1 = weight_gradients %0
        %2: f32[4, 4] V = reshard %net.0.weight (backward all_reduce)
        %3: f32[6, 4] V = linear(%args[0], %2)
        %4: f32[6, 1000] S(1) = linears %1, %3, %0
        %5: f32[] P = sum(%4)
        %6: f32[] R = reshard %5 (all_reduce)
        return %6
    """
    assert_rewrites("cover_parameter_gradients", sharded_head(), before, after)


def test_parameters_share_a_collective_that_starts_early():
    before = """
        %0: f32[<s0>, 4] S(0) = reshard %args[0] (slice)
        %1: f32[4, 4] V = reshard %net.0.0.weight (backward all_reduce)
        %2: f32[<s0>, 4] S(0) = linear(%0, %1)
        %3: f32[<s0>, 4] S(0) = tanh(%2)
        %4: f32[4, 4] V = reshard %net.0.2.weight (backward all_reduce)
        %5: f32[<s0>, 4] S(0) = linear(%3, %4)
        %6: f32[] P = sum(%5)
        %7: f32[] R = reshard %6 (all_reduce)
        return %7
    """
    after = """
        %0 = start %net.0.0.weight, %net.0.2.weight (backward all_reduce)
        %1: f32[<s0>, 4] S(0) = reshard %args[0] (slice)
        %2: f32[4, 4] V, %3: f32[4, 4] V = wait %0
        %4: f32[<s0>, 4] S(0) = linear(%1, %2)
        %5: f32[<s0>, 4] S(0) = tanh(%4)
        %6: f32[<s0>, 4] S(0) = linear(%5, %3)
        %7: f32[] P = sum(%6)
        %8: f32[] R = reshard %7 (all_reduce)
        return %8
    """
    assert_rewrites("bucket_parameters", data_parallel("dp"), before, after)


def test_a_block_becomes_a_region_with_its_collectives():
    before = """
        %0: f32[4, 4] R = reshard %net.0.0.weight
        %1: f32[1, 4] R = linear(%args[0], %0)
        %2: f32[1, 4] V = reshard %1 (backward all_reduce)
        %3: f32[8, 4] S(0) = reshard %net.0.1.weight
        %4: f32[1, 8] S(1) = linear(%2, %3)
        %5: f32[1, 8] S(1) = tanh(%4)
        %6: f32[4, 8] S(1) = reshard %net.0.3.weight
        %7: f32[1, 4] P = linear(%5, %6)
        %8: f32[] P = sum(%7)
        %9: f32[] R = reshard %8 (all_reduce)
        return %9
    """
    after = """
        %0: f32[4, 4] R = reshard %net.0.0.weight
        %1: f32[8, 4] S(0) = reshard %net.0.1.weight
        %2: f32[4, 8] S(1) = reshard %net.0.3.weight
        %3: f32[1, 4] P = compiled %args[0], %0, %1, %2
            %4: f32[1, 4] R = linear(%args[0], %0)
            %5: f32[1, 4] V = reshard %4 (backward all_reduce)
            %6: f32[1, 8] S(1) = linear(%5, %1)
            %7: f32[1, 8] S(1) = tanh(%6)
            %3: f32[1, 4] P = linear(%7, %2)
        %8: f32[] P = sum(%3)
        %9: f32[] R = reshard %8 (all_reduce)
        return %9
    """
    assert_rewrites("cut_regions", megatron(compile=True), before, after)


def test_what_backward_makes_again_is_freed_behind_its_last_reader():
    before = """
        %0: f32[<s0>, 4] S(0) = reshard %args[0] (slice)
        %1: f32[4, 4] V = reshard %net.0.0.weight (all_gather; backward reduce_scatter)
        %2: f32[<s0>, 4] S(0) = linear(%0, %1)
        %3: f32[<s0>, 4] S(0) = tanh(%2)
        %4: f32[4, 4] V = reshard %net.0.2.weight (all_gather; backward reduce_scatter)
        %5: f32[<s0>, 4] S(0) = linear(%3, %4)
        %6: f32[] P = sum(%5)
        %7: f32[] R = reshard %6 (all_reduce)
        return %7
    """
    after = """
        %0: f32[<s0>, 4] S(0) = reshard %args[0] (slice)
        %1: f32[4, 4] V = reshard %net.0.0.weight (all_gather; backward reduce_scatter)
        %2: f32[<s0>, 4] S(0) = linear(%0, %1)
        %3: f32[<s0>, 4] S(0) = tanh(%2)
        %4: f32[4, 4] V = reshard %net.0.2.weight (all_gather; backward reduce_scatter)
        %5: f32[<s0>, 4] S(0) = linear(%3, %4)
        free, and in backward gather again %4
        free, and in backward recompute %2, %3
        free, and in backward gather again %1
        %6: f32[] P = sum(%5)
        %7: f32[] R = reshard %6 (all_reduce)
        return %7
    """
    assert_rewrites("free_saved_tensors", data_parallel("zero3", recompute=True), before, after)


def test_the_policies_compose():
    before = """
        %0: f32[4, 4] R = reshard %net.0.0.weight
        %1: f32[1, 4] R = linear(%args[0], %0)
        %2: f32[1, 4] V = reshard %1 (backward all_reduce)
        %3: f32[8, 4] S(0) = reshard %net.0.1.weight
        %4: f32[1, 8] S(1) = linear(%2, %3)
        %5: f32[1, 8] S(1) = tanh(%4)
        %6: f32[4, 8] S(1) = reshard %net.0.3.weight
        %7: f32[1, 4] P = linear(%5, %6)
        %8: f32[] P = sum(%7)
        %9: f32[] R = reshard %8 (all_reduce)
        return %9
    """
    after = """
        %0: f32[4, 4] R, %1: f32[8, 4] S(0) = reshard %net.0.0.weight, %net.0.1.weight
        %2: f32[1, 8] S(1) = compiled %args[0], %0, %1
            %3: f32[1, 4] R = linear(%args[0], %0)
            %4 = start %3 (backward all_reduce)
            %5 = weight_gradients %1
            %6: f32[1, 4] V = wait %4
            %7: f32[1, 8] S(1) = linears %5, %6, %1
            %2: f32[1, 8] S(1) = tanh(%7)
        free, and in backward recompute %2
        %8: f32[4, 8] S(1) = reshard %net.0.3.weight
        %9: f32[1, 4] P = linear(%2, %8)
        %10: f32[] P = sum(%9)
        %11: f32[] R = reshard %10 (all_reduce)
        return %11
    """
    assert_rewrites("schedule", megatron(compile=True, recompute=True), before, after)


def gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def causal(x):
    positions = torch.arange(x.shape[-2])
    return F.scaled_dot_product_attention(x, x, x, positions <= positions[:, None])


def narrow(self, x):
    return x.bfloat16() * self.weight.bfloat16()


def routed(self, x):
    rows = x.flatten(0, 1)
    order = (choices := rows.argmax(1)).argsort()
    y = F.grouped_mm(rows[order], self.weight.expand(4, 4, 4), offs=choices.float().histc(4, 0, 3).cumsum(0))
    return torch.zeros_like(y).index_copy(0, order, y)


SIMPLIFICATIONS = {
    "normalize": (lambda self, x: F.mse_loss(x, -x), "neg mse_loss", "neg mse_loss mean"),
    "simplify_attention": (
        lambda self, x: causal(x),
        "arange reshape le scaled_dot_product_attention(4)",
        "arange reshape le scaled_dot_product_attention(3)",
    ),
    "fuse": (lambda self, x: (x.cos(), gelu(x))[1], "cos mul pow mul add mul tanh add mul", "gelu"),
    "merge_repeats": (lambda self, x: x.sin() + x.sin(), "sin sin add", "sin add"),
    "join_chunks": (
        lambda self, x: torch.cat([each.sin() for each in x.split(2, 2)], 2) + 1,
        "split_with_sizes sin sin cat add",
        "sin add",
    ),
    "route_experts": (
        routed,
        "reshape argmax sort index expand _to_copy histc cumsum grouped_mm(3) full index_copy(3)",
        "reshape argmax expand reshape reshape experts(3) reshape",
    ),
    "unflatten": (lambda self, x: x.flatten(0, 1).sin().view(2, 3, 4), "reshape sin reshape", "sin"),
    "narrow_parameters": (narrow, "_to_copy _to_copy mul", "_to_copy mul"),
}


@pytest.mark.parametrize("name", [each.run.__name__ for each in SIMPLIFY])
def test_a_simplification_rewrites_the_logical_graph(name):
    def listing():
        counts = {node: len(operands(node)) for node in graph.nodes if is_operator(node)}
        return " ".join(operator_name(node) + (f"({count})" if count > 2 else "") for node, count in counts.items())

    forward, before, after = SIMPLIFICATIONS[name]
    model = Lambda(forward, weight=nn.Parameter(torch.ones(4)))
    setting = Setting(model, CPU, keeps_whole)
    graph = capture(model, model.forward, Call((torch.ones(2, 3, 4),), {}), setting).graph
    for each in SIMPLIFY:
        if each.run.__name__ == name:
            assert listing() == before
            each.run(graph, setting)
            assert listing() == after
            break
        each.run(graph, setting)


def test_a_causal_mask_is_dropped_only_at_the_lengths_where_it_is_causal():
    def windowed(x):
        keys, queries = torch.arange(x.shape[-2]), torch.arange(x.shape[-2])[:, None]
        return F.scaled_dot_product_attention(x, x, x, (keys <= queries) & (keys > queries - 8))

    builder = planned(Lambda(windowed), (torch.ones(2, 5, 4),), (torch.ones(2, 3, 4),))
    symbols = builder.captured.program.symbols
    assert "None, 0.0, True" in str(partitioned(builder))
    assert [symbols.sizes_for((2, length, 4)) is not None for length in (4, 8, 9)] == [True, True, False]


def test_every_rank_has_the_same_sharded_graph_and_its_own_code():
    model = Lambda(lambda self, x: self.layer(x).flatten(0, 1).sum(0), layer=linear())
    builder = planned(model, (torch.ones(3, 5, 4),), strategy="dp")
    first, second = (builder.lower((rank,), None, "Model") for rank in (0, 1))
    assert str(first.graphs[0]) == str(second.graphs[0]) and "f32[15, 4] S(0 by 5)" in str(first.graphs[0])
    assert "[10, 4]" in first.module.code and "[5, 4]" in second.module.code


def test_a_flattened_batch_needs_no_reshard_at_any_size():
    """With 4 rows the two ways to split the flattened batch agree, and the search may take either."""
    model = Lambda(lambda self, x: self.layer(x.flatten(0, 1)).tanh().sum(), layer=linear())
    builder = planned(model, (torch.ones(4, 5, 4),), (torch.ones(2, 3, 4),), strategy="dp")
    assert str(partitioned(builder)).count("reshard") == 3  # the input, the weight and the sum


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda graph: graph.nodes.reverse(), "before it is made"),
        (lambda graph: graph.nodes.append(graph.nodes[-1]), "a second time"),
        (lambda graph: graph.nodes.pop(), "never made"),
        (lambda graph: graph.nodes[4].inputs.__setitem__(0, graph.nodes[1].outputs[0]), "in another layout"),
        (lambda graph: setattr(op := graph.nodes[4], "sharding", op.sharding._replace(results=(("P",),))), "rule"),
        (lambda graph: graph.nodes.append(ir.WeightGradients([], [ir.Value.token()])), "not used once"),
    ],
)
def test_the_checker_catches_a_broken_graph(spoil, message):
    checks.is_well_sharded(graph := partitioned(megatron()))
    spoil(graph)
    with pytest.raises(AssertionError, match=message):
        checks.is_well_sharded(graph)


def test_a_pass_is_refused_a_graph_that_lacks_what_it_needs():
    builder = megatron()
    with pytest.raises(AssertionError, match="scheduled already"):
        builder.optimize(builder.optimize(partitioned(builder)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"outputs": "full"}, "the logits are returned at once"),
        ({"strategy": "pipeline"}, "a pipeline returns its logits"),
        ({"hardware": "h100", "strategy": "1d"}, "too few to be worth chunks"),
    ],
)
def test_the_plan_says_why_an_optimization_does_not_apply(options, reason, tmp_path):
    plan = autopar.make_plan(llama(), 2, text(0), **options)
    (line,) = (line for line in str(plan).splitlines() if line.startswith("fuse the head"))
    assert "not applied" in line and reason in line
    plan.save(tmp_path / "plan.json")
    assert autopar.Plan.load(tmp_path / "plan.json").optimizations == plan.optimizations


@pytest.mark.parametrize(("builder", "anchor"), [(head, "linear"), (tied, "embedding")])
def test_the_search_prices_a_fused_operator(builder, anchor):
    """Held to the same layouts without it, the step is predicted to be slower."""
    found = builder()
    problem = Problem(found.captured, found.constraints, TimeModel(SLOW, (2,)))
    variable, shardings = next(x for node, x in problem.operators.items() if operator_name(node) == anchor)
    unfused = search(problem, [Table((variable,), np.array([1e15 * bool(each.fusion) for each in shardings]))])
    assert not any(each.fusion for each in unfused.shardings.values())
    assert search(problem).seconds < unfused.seconds


def test_a_rule_can_offer_an_algorithm_of_its_own(monkeypatch, tmp_path):
    def other_kernel(x):
        return x.sin()

    class Quick(Algorithm):
        name = "quick"

        def __init__(self, share):
            self.share = share

        def shardings(self, plain, site):
            return [plain._replace(algorithm=AlgorithmUse(self.name, ()))]

        def seconds(self, plain, *rest):
            return self.share * plain

        def kernel(self, sharding, site, operands):
            return other_kernel, tuple(operands), {}

    for share in (0.5, 2):
        monkeypatch.setitem(RULES, torch.ops.aten.sin.default, autopar.Rule("... -> ...", algorithms=(Quick(share),)))
        plan = autopar.make_plan(model := nn.Sequential(linear(), Lambda(torch.sin)), 2, (torch.ones(6, 4),))
        plan.save(tmp_path / "plan.json")
        again = autopar.make_plan(model, 2, (torch.ones(6, 4),), plan=tmp_path / "plan.json")
        for each in (plan, again):
            assert ("other_kernel" in each.graph.code) == ("by quick" in str(each.sharded_graphs[0])) == (share < 1)


def test_a_sort_of_a_replicated_score_gets_one_source():
    def forward(self, x):
        return self.body(x[self.score(x).detach()[:, 0].argsort()])

    model = Lambda(forward, score=nn.Linear(4, 1, bias=False), body=nn.Linear(4, 8, bias=False))
    before, after = around(
        "agree_replicas", planned(model, (torch.ones(6, 4),), pins={"score.weight": WHOLE}, strategy="1d")
    )
    assert "%6: f32[6, 4] R = index(%args[0], [%5])" in before
    assert after.splitlines()[4:8] == [
        "%4: f32[6] R, %5: i64[6] R = sort(%3)",
        "%6: i64[6] P = reshard %5 (mask)",
        "%7: i64[6] R = reshard %6 (all_reduce)",
        "%8: f32[6, 4] R = index(%args[0], [%7])",
    ]
