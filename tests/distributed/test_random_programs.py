"""Random small programs under random legal plans, with random recomputation and changing shapes."""

import contextlib
import copy
import dataclasses
import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
from harness import DEVICE, assert_close, assert_same_gradients, on_cuda, on_ranks, slow
from nccl_model import under_nccl_model
from programs import (
    FIRST_LARGE_RUN_SEED,
    FIRST_REPEATING_SEED,
    FIRST_WIDER_SEED,
    FIRST_WINDOW_SEED,
    Program,
    TokenProgram,
    attend,
)
from torch.distributed.device_mesh import init_device_mesh

import autopar
from autopar import _torch
from autopar.cost.hardware import Link
from autopar.cost.presets import PRESETS
from autopar.ir import nodes as ir
from autopar.ir.sizes import formulas_in
from autopar.passes import manager
from autopar.passes.optimize import scheduler
from autopar.rules.algorithm import Algorithm
from autopar.search import solve as search
from autopar.search import tiles
from autopar.search.eliminate import Table, minimize
from autopar.search.memory.block_options import BlockOptions
from autopar.search.penalties import OFF_STRATEGY


def is_split(plan):
    return bool(plan.stages) or any(word in plan.graph.code for word in ("all_", "reduce"))


def check_programs(shape, seeds):
    """Returns what the plans have reached. Every other one of the wider programs takes a second derivative too."""
    mesh, num_split, reached = init_device_mesh(DEVICE, shape), 0, set()
    for seed in seeds:
        rng = np.random.default_rng(seed)
        search.minimize = lambda sizes, tables, rng=rng: [int(rng.integers(size)) for size in sizes]
        reference = Program(seed).to(DEVICE)
        model = autopar.autoparallelize(copy.deepcopy(reference), mesh, recompute=seed % 3 == 0)
        print("seed", seed)  # shown if it fails
        for growth in (0, 1, 4) if seed % 4 == 0 else (0,):
            sides = []
            for each in (reference, model):
                each.zero_grad()
                try:
                    last, rest = each(*(inputs := reference.example(growth, DEVICE)))
                except (RuntimeError, IndexError, ValueError):
                    assert each is reference, f"seed {seed}"
                    break
                loss = last.cos().sum() + rest
                if seed >= FIRST_WIDER_SEED and seed % 2 and attend not in [each.offered[x[0]] for x in each.steps]:
                    (grad,) = torch.autograd.grad(loss, inputs, create_graph=True)
                    loss = loss + grad.sin().sum()
                loss.backward()
                sides.append((last, rest, inputs[0].grad))
            for expected, actual in zip(*sides, strict=True):
                assert_close(actual, expected, f"seed {seed}", floor=1, tolerance=1e-9)
            if sides:
                assert_same_gradients(model, reference, tolerance=1e-6, floor=1)
        plan = autopar.get_plan(model)
        assert not plan.breaks or seed >= FIRST_WIDER_SEED, seed  # a custom function may meet a gradient there
        num_split += bool(plan.breaks) or is_split(plan)
        reached |= reached_by(plan)
    assert num_split > 0.8 * len(seeds)
    return reached


MESHES = [(2,), (3,), (2, 2), (2,), (3, 2)]


@pytest.mark.parametrize("number", [n if n < 1 else slow(n) for n in range(23)])
def test_random_programs_match_one_device(number):
    mesh = MESHES[number % len(MESHES)]
    on_ranks(
        math.prod(mesh),
        check_programs,
        mesh,
        range(100 * number, 100 * number + (20 if number < 3 else 100)),
        timeout=550,
    )


@pytest.mark.parametrize("number", [n if n < 1 else slow(n) for n in range(11)])
def test_wider_random_programs_match_one_device(number):
    mesh, first = MESHES[number % len(MESHES)], FIRST_WIDER_SEED + 100 * number
    on_ranks(math.prod(mesh), check_programs, mesh, range(first, first + (60 if number else 16)), timeout=550)


def test_conjugates_and_measured_sizes_beside_a_gradient_inside_forward():
    on_ranks(2, check_programs, (2,), [5120, 5340])


def test_an_idle_rank_recomputes_the_collectives_behind_a_mask():
    on_ranks(6, check_programs, (3, 2), [417])


# On a slow core a tiny head is worth chunks, and on a slow link its gradient is worth putting off.
SLOW_CORE = dataclasses.replace(PRESETS["cpu"], flops=1e7, half_flops=1e7)
SLOW_LINK = dataclasses.replace(SLOW_CORE, inside=Link(1e-4, 1e4), overlap=0.8)
ONE_AXIS = ["auto", "sp", "zero3", "1d", "auto", "pipeline", "dp", "zero1", "cp"]
TWO_AXES = ["2d", "auto", ("zero3", "sp"), ("dp", "1d"), ("pipeline", "auto"), "auto", ("zero1", "pipeline")]

FIRST_OFFLOADING_SEED, FIRST_TILING_SEED = 600, 800  # within each thousand
LARGE_ONE_AXIS = ["ep", "cp", "sp", "auto", "1d", "pipeline", "zero1"]
LARGE_TWO_AXES = [("zero3", "ep"), ("ep", "sp"), ("pipeline", "ep"), "cp", "auto", ("cp", "1d")]


@dataclasses.dataclass
class Trial:
    """How a token program is planned and called."""

    options: dict
    shapes: list  # each call's rows and length
    follows_costs: bool  # the plan is drawn near the fastest, and not from all legal ones
    steps: bool  # it trains through train_step
    accumulates: bool  # every other call is inside no_sync
    reads: list  # for each call, the outputs besides the loss that backward starts from

    @staticmethod
    def draw(seed, mesh, compile):
        rng, strategies = random.Random(f"trial {seed}"), ONE_AXIS if len(mesh) == 1 else TWO_AXES
        if FIRST_LARGE_RUN_SEED <= seed < FIRST_WINDOW_SEED:
            strategies = LARGE_ONE_AXIS if len(mesh) == 1 else LARGE_TWO_AXES
        strategy = strategies[seed % len(strategies)]
        options = {
            "strategy": strategy,
            "recompute": rng.choice((True, True, "auto", False)),
            "hardware": rng.choice((SLOW_CORE, SLOW_LINK)),
            "compile": compile,
        }
        if pipelined := "pipeline" in strategy:
            options["microbatches"] = rng.choice((1, 2, 3))
        # The first call gets a graph for its own sizes, and the second one with symbols, which may serve the rest.
        # A fused head needs 512 tokens on a rank.
        rows, lengths = ((23, 26, 29), (41, 46, 53)) if rng.random() < 0.5 else ((3, 4, 5, 7), (4, 5, 6, 9))
        if FIRST_WINDOW_SEED <= seed < FIRST_REPEATING_SEED:  # a band needs long rows
            rows, lengths = (2, 3, 5), (131, 144, 150)
        shapes = [*zip(rng.sample(rows, 3), rng.sample(lengths, 3), strict=True)]
        shapes.append((rng.choice((1, 2, 2)), rng.choice((2, 3, 7))))
        if seed >= FIRST_LARGE_RUN_SEED and rng.random() < 0.4:
            options["accumulation"] = rng.choice((2, 3))
        options["offload"] = seed % 1000 >= FIRST_OFFLOADING_SEED and seed % 3 == 0
        if seed % 1000 >= FIRST_TILING_SEED:
            options["offload"] = "all" if options["offload"] else "activations"
            options["hardware"] = dataclasses.replace(options["hardware"], device="cuda")
        return Trial(
            options,
            shapes,
            follows_costs=rng.random() < 0.6,
            steps=pipelined or "accumulation" in options or rng.random() < 0.4,
            accumulates=rng.random() < 0.3,
            reads=[[name for name in ("logits", "hidden") if rng.random() < 0.3] for _ in shapes],
        )


def random_minimize(seed, follows_costs):
    """A `minimize` that respects the penalties, so its plans are legal. It blurs the times, or ignores them.

    Only blurred times are likely to give a fused operator, for which several operators' choices must agree.
    """
    rng = np.random.default_rng(seed)

    def blurred(costs):
        factors = rng.uniform(0.5, 1, costs.shape) if follows_costs else np.zeros(costs.shape)
        return costs * np.where(costs < OFF_STRATEGY, factors, 1)

    def choose(sizes, tables):
        whims = [Table((variable,), 1000 * rng.random(size)) for variable, size in enumerate(sizes)]
        return minimize(sizes, [table._replace(costs=blurred(table.costs)) for table in tables] + whims)

    return choose


def make_every_pass_report():
    """Plans then also list the passes that return no outcome, as applied if they have changed what they were given."""

    def reporting(run, snapshot):
        def wrapper(subject, *context):
            before = snapshot(subject)
            outcomes = run(subject, *context)
            return [ir.Outcome(run.__name__, snapshot(subject) != before, "")] if outcomes is None else outcomes

        return wrapper

    for passes in (manager.SIMPLIFY, manager.OPTIMIZE):
        passes[:] = [each._replace(run=reporting(each.run, str)) for each in passes]
    scheduler.POLICIES = [reporting(policy, dict) for policy in scheduler.POLICIES]


def algorithm_names(base=Algorithm):
    """Those of the rules' algorithms. A part of a fused operator has no kernel, and counts with its pass."""
    found = {each.name for each in base.__subclasses__() if each.kernel is not Algorithm.kernel}
    return found.union(*map(algorithm_names, base.__subclasses__()))


def all_nodes(nodes):
    for node in nodes:
        yield node
        yield from all_nodes(getattr(node, "body", ()))


SYMBOLIC, RECOMPUTING = "with symbolic sizes", "in a plan that recomputes"


def reached_by(plan):
    """Pairs of an optimization or algorithm that the plan has applied, and a circumstance in which it has."""
    nodes = [node for graph in plan.sharded_graphs for node in all_nodes(graph.nodes)]
    applied = {each.name for each in plan.optimizations if each.applied}
    applied |= {node.sharding.algorithm.name for node in nodes if isinstance(node, ir.Op) and node.sharding.algorithm}
    circumstances = {
        SYMBOLIC: any(formulas_in(x.type) for node in nodes for x in node.outputs),
        RECOMPUTING: any(isinstance(node, ir.Free) and not node.regathers for node in nodes),
    }
    return {(name, circumstance) for name in applied for circumstance, holds in circumstances.items() if holds}


def train(model, inputs, reads):
    outputs = model(*inputs)
    sum((outputs[name].sin().mean() for name in reads), outputs["loss"]).backward()
    return outputs


@contextlib.contextmanager
def random_remat(seed):
    """Each block takes any of its ways to the backward pass, with tiles if it has some, and those of a few tokens."""
    offered = BlockOptions.of

    def one_of_them(self, block, is_last):
        ways = offered(self, block, is_last)
        ways = [way for way in ways if way.stretches] or ways
        return [random.Random(f"{seed} {block.nodes[0]}").choice(ways)]

    small = {"_FEWEST_TILES": 2, "_MOST_TILES": 3, "_ROWS_PER_FEATURE": 0, "_LEAST_ROWS": 2}
    with mock.patch.object(BlockOptions, "of", one_of_them), mock.patch.multiple(tiles, **small):
        yield


def check_token_program(mesh, seed, trial):
    """Returns each call's plan."""
    search.minimize = random_minimize(seed, trial.follows_costs)
    reference, plans = TokenProgram(seed).to(DEVICE), []
    model = autopar.autoparallelize(copy.deepcopy(reference), mesh, **trial.options)
    for number, (shape, reads) in enumerate(zip(trial.shapes, trial.reads, strict=False)):
        inputs, holds = [x.to(DEVICE) for x in reference.example(*shape)], trial.accumulates and number % 2 == 0
        expected = train(reference, inputs, [] if trial.steps else reads)
        with autopar.no_sync(model) if holds else contextlib.nullcontext():
            actual = {"loss": autopar.train_step(model, *inputs)} if trial.steps else train(model, inputs, reads)
        for name, value in actual.items():
            assert_close(value, expected[name], f"the {name} of call {number}", floor=1, tolerance=1e-9)
        if not holds:
            assert_same_gradients(model, reference, tolerance=1e-6, floor=1)
            model.zero_grad()
            reference.zero_grad()
        plans.append(autopar.get_plan(model))
        assert not plans[-1].breaks, plans[-1].breaks
    return plans


def check_token_programs(shape, seeds, compiled_seeds=(), backend="inductor"):
    """Returns the names of the optimizations that the plans list, and what they have reached."""
    make_every_pass_report()
    if backend != "inductor":
        _torch.compile_whole = lambda run, options: torch.compile(run, fullgraph=True, dynamic=False, backend=backend)
    mesh, plans = init_device_mesh(DEVICE, shape), []
    for seed, compile in [*((seed, False) for seed in seeds), *((seed, True) for seed in compiled_seeds)]:
        trial = Trial.draw(seed, shape, compile)
        try:
            with random_remat(seed) if seed % 1000 >= FIRST_TILING_SEED else contextlib.nullcontext():
                plans += check_token_program(mesh, seed, trial)
        except Exception as error:
            raise AssertionError(f"seed {seed} on {shape}: {trial}") from error
    assert sum(map(is_split, plans)) > 0.8 * len(plans)
    return {each.name for plan in plans for each in plan.optimizations}, set().union(*map(reached_by, plans))


def run_token_programs(shape, seeds, compiled_seeds=(), backend="inductor"):
    return on_ranks(math.prod(shape), check_token_programs, shape, seeds, compiled_seeds, backend, timeout=550)[0]


# For each mesh, the seeds to run as they are and those to run compiled. Symbolic sizes take seconds to trace, so these
# are few, and picked to reach everything between them. If a change leaves something unreached, add a seed that
# reaches it; for a new pass, give the programs its pattern first.
COVERING_SEEDS = {
    (2,): ([4, 10, 29, 30, 41, 424, 7000, 7015, 7018, 7027, 7105, 8001, 8003, 8022, 9005], [29]),
    (3,): ([2], []),
    (2, 2): ([196, 199], []),
}
WIDER_COVERING_SEEDS = [5064, 5196]


def test_a_few_token_programs_match_one_device():
    _, reached = run_token_programs((2,), [29, 7000, 7005, 8022, 9005])
    assert {("banded attention", RECOMPUTING), ("plan equal blocks once", SYMBOLIC)} <= reached


@pytest.mark.sweep
def test_token_programs_reach_every_pass_and_algorithm():
    names, reached = algorithm_names(), set()
    assert names, "no algorithm was found"
    for shape, (seeds, compiled_seeds) in COVERING_SEEDS.items():
        listed, found = run_token_programs(shape, seeds, compiled_seeds, backend="aot_eager")
        names, reached = names | listed, reached | found
    reached |= on_ranks(2, check_programs, (2,), WIDER_COVERING_SEEDS)[0]
    wanted = {(name, circumstance) for name in names for circumstance in (SYMBOLIC, RECOMPUTING)}
    assert not wanted - reached, f"never applied: {sorted(wanted - reached)}"


@pytest.mark.parametrize("number", [slow(n) for n in range(15)])
def test_token_programs_match_one_device(number):
    run_token_programs([(2,), (3,), (2, 2)][number % 3], range(200 + 20 * number, 220 + 20 * number))


@pytest.mark.parametrize("number", [slow(n) for n in range(9)])
def test_token_programs_with_experts_rings_and_microbatches_match_one_device(number):
    first = FIRST_LARGE_RUN_SEED + 14 * number
    run_token_programs([(2,), (3,), (2, 2)][number % 3], range(first, first + 14))


@pytest.mark.parametrize("first", [slow(FIRST_WINDOW_SEED), slow(FIRST_REPEATING_SEED)])
@pytest.mark.parametrize("number", range(3))
def test_token_programs_with_windows_and_equal_blocks_match_one_device(first, number):
    start = first + 14 * number
    _, reached = run_token_programs([(2,), (3,), (2, 2)][number], range(start, start + 14))
    assert ("banded attention" if first == FIRST_WINDOW_SEED else "plan equal blocks once", SYMBOLIC) in reached


@pytest.mark.parametrize("first", [slow(800), slow(FIRST_LARGE_RUN_SEED + 800), slow(FIRST_REPEATING_SEED + 800)])
@pytest.mark.parametrize("number", range(3))
def test_token_programs_in_tiles_and_with_offloaded_activations_match_one_device(first, number):
    start = first + 8 * number
    _, reached = run_token_programs([(2,), (3,), (2, 2)][number], range(start, start + 8))
    assert {("run in tiles", SYMBOLIC), ("offload activations to the host", SYMBOLIC)} <= reached


@pytest.mark.parametrize("number", [on_cuda(n, is_slow=n > 0) for n in range(4)])
def test_random_programs_match_one_device_on_cuda(number):
    mesh, first = MESHES[number % 3], FIRST_WIDER_SEED - 8 + 1000 * number
    on_ranks(math.prod(mesh), check_programs, mesh, range(first, first + (50 if number else 16)), timeout=550)


@pytest.mark.parametrize(
    "first",
    [on_cuda(7602), *(on_cuda(n, is_slow=True) for n in (600, 611, 7600, 8601, 9600))],
)
def test_token_programs_match_one_device_on_cuda(first):
    run_token_programs(MESHES[first % 3], range(first, first + (1 if first == 7602 else 6)))


NCCL_MESHES = [(2,), (3,), (2, 2), (4,), (3, 2), (2, 2), (4, 2), (2, 2, 2)]


@pytest.mark.parametrize("number", [slow(n) for n in range(16)])
def test_random_programs_keep_nccls_rules(number):
    """With the token programs below, 512 programs and plans."""
    mesh, first = NCCL_MESHES[number % 8], 3000 + 28 * number + (FIRST_WIDER_SEED - 2000) * (number > 7)
    under_nccl_model(math.prod(mesh), check_programs, mesh, range(first, first + 28), timeout=550)


@pytest.mark.parametrize("number", [slow(n) for n in range(8)])
def test_token_programs_keep_nccls_rules(number):
    mesh, first = (
        [(2,), (3,), (2, 2), (4, 2)][number % 4],
        8 * number + (FIRST_LARGE_RUN_SEED if number > 3 else 0) + 600,
    )
    under_nccl_model(math.prod(mesh), check_token_programs, mesh, range(first, first + 8), timeout=550)


@pytest.mark.parametrize("seed", [slow(29), slow(30)])
def test_token_programs_match_one_device_under_inductor(seed):
    _, reached = run_token_programs((2,), [], [seed])
    assert {("compile", SYMBOLIC), ("compile", RECOMPUTING)} <= reached


def test_on_a_slow_link_the_loss_stays_in_a_pipelines_last_chunk():
    options = {"strategy": "pipeline", "microbatches": 3, "hardware": SLOW_LINK}
    trial = Trial(options, [(3, 6)], follows_costs=False, steps=True, accumulates=False, reads=[[]])

    def check():
        (plan,) = check_token_program((3,), 3000, trial)
        assert plan.stages.num_chunks == 6

    on_ranks(3, check)


def test_microbatches_stay_apart_where_packed_tokens_return_to_their_rows_under_sp():
    options = {"strategy": "sp", "accumulation": 2, "hardware": SLOW_CORE}
    trial = Trial(options, [(3, 9)], follows_costs=False, steps=True, accumulates=False, reads=[[]])

    def check():
        (plan,) = check_token_program((3,), 7023, trial)
        assert is_split(plan)
        assert {"accumulate gradients", "compute only the live tokens"} <= {
            x.name for x in plan.optimizations if x.applied
        }

    on_ranks(3, check)
