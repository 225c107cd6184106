import dataclasses
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from models import Lambda, gpt2, llama, text
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import lil_matrix
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import autopar
from autopar.capture.arguments.call import Call
from autopar.cost.presets import PRESETS
from autopar.planner.analyze import Tracing, capture_and_analyze
from autopar.planner.candidates import problem_for
from autopar.planner.options import Options
from autopar.planner.targets import make_target
from autopar.search import eliminate, solve
from autopar.search.eliminate import Table, minimize
from autopar.search.solve import total

SLOW = dataclasses.replace(PRESETS["cpu"], flops=2e8)


def milp_minimum(sizes, tables):
    """One binary for each value of each variable, and one weight for each entry of each table, tied to them."""
    starts = np.cumsum([0, *sizes, *(table.costs.size for table in tables)])
    rows = [({starts[v] + i: 1 for i in range(size)}, 1) for v, size in enumerate(sizes)]
    for start, (variables, costs, _) in zip(starts[len(sizes) :], tables, strict=False):
        entries = start + np.arange(costs.size).reshape(costs.shape)
        for position, variable in enumerate(variables):
            for value in range(sizes[variable]):
                rows.append((dict.fromkeys(entries.take(value, position).flat, 1) | {starts[variable] + value: -1}, 0))
    matrix = lil_matrix((len(rows), starts[-1]))
    for number, (row, _) in enumerate(rows):
        matrix[number, list(row)] = list(row.values())
    objective = np.concatenate([np.zeros(sum(sizes)), *(table.weight * table.costs.ravel() for table in tables)])
    right = [value for _, value in rows]
    result = milp(
        objective,
        constraints=LinearConstraint(matrix.tocsr(), right, right),
        integrality=np.arange(starts[-1]) < sum(sizes),
        options={"mip_rel_gap": 0},
    )
    assert result.success
    return result.fun


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(16, 48), nn.Linear(16, 48), nn.Linear(48, 16)

    def forward(self, x):
        return (x + self.c(self.a(x).relu() * self.b(x))).square().mean()


@pytest.mark.parametrize(
    ("build", "batch", "mesh"),
    [
        (Branches, {"x": torch.ones(32, 16)}, (4,)),
        (Branches, {"x": torch.ones(70, 16)}, (2, 2)),
        (lambda: llama(num_hidden_layers=1), text(0), (2,)),
        (gpt2, text(0, rows=3), (2,)),
    ],
)
def test_the_search_equals_an_exact_milp(build, batch, mesh):
    model = build()
    target = make_target(model, [mesh], Options(), SLOW, torch.device("cpu"))
    problem = problem_for(
        target, capture_and_analyze(target, model, model.forward, Call((), batch), Tracing(model, "auto")), {}
    )
    values = minimize(problem.sizes, problem.times)
    assert any(option[values[variable]].factors for variable, option in problem.operators.values())
    assert total(problem.times, values) == pytest.approx(milp_minimum(problem.sizes, problem.times), rel=1e-9)


def random_problem(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 4, 7).tolist()
    pairs = [pair for pair in itertools.permutations(range(7), 2) if random.random() < 0.3]
    tables = [Table(pair, random.integers(100, size=[sizes[v] for v in pair]) * 1.0) for pair in pairs]
    return sizes, tables, sorted(total(tables, values) for values in itertools.product(*map(range, sizes)))


@pytest.mark.parametrize("seed", range(10))
def test_elimination_equals_brute_force(seed):
    sizes, tables, totals = random_problem(seed)
    assert total(tables, minimize(sizes, tables)) == totals[0]


def test_elimination_in_parts_stays_near_the_best(monkeypatch):
    monkeypatch.setattr(eliminate, "MAX_ENTRIES", 1)
    for seed in range(10):
        sizes, tables, totals = random_problem(seed)
        assert total(tables, minimize(sizes, tables)) <= totals[len(totals) // 10]


def test_auto_mixes_strategies_and_beats_each():
    with torch.device("meta"):
        model = llama(hidden_size=256, intermediate_size=704, vocab_size=32000)
    batch = text(0, rows=16, length=128, padded=False)
    plans = {name: autopar.make_plan(model, (2,), batch, strategy=name) for name in ("auto", "dp", "1d")}
    assert plans["auto"].step_seconds < min(plans["dp"].step_seconds, plans["1d"].step_seconds)
    assert plans["auto"].computed["lm_head.weight"] == plans["1d"].computed["lm_head.weight"]
    assert plans["auto"].computed["model.layers.0.mlp.up_proj.weight"] == ("V",)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_auto_keeps_weights_whole_where_splitting_them_gains_less_than_the_predictions_error():
    widths = (3, 64), (64, 128), (128, 256)
    layers = [each for pair in widths for each in (nn.Conv2d(*pair, 4, 2, 1), nn.LeakyReLU())]
    model, images = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 1)), (torch.empty(32, 3, 32, 32),)
    plan = autopar.make_plan(model, 2, images)
    with mock.patch.object(solve, "_USUAL_ERROR", 0):
        fastest = autopar.make_plan(model, 2, images)
    assert fastest.step_seconds < plan.step_seconds < 1.07 * fastest.step_seconds
    assert set(plan.computed.values()) == {("V",)} != set(fastest.computed.values())


def test_1d_finds_megatrons_layout():
    layouts = autopar.make_plan(llama(), (2,), text(0), strategy="1d").layouts
    rows, columns = {"o_proj", "down_proj"}, {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}
    for name, (placement,) in layouts.items():
        layer = name.split(".")[-2]
        split = layer in columns | {"embed_tokens", "lm_head"}
        assert placement == (Shard(1) if layer in rows else Shard(0) if split else Replicate()), name


def test_the_batch_may_be_the_second_dimension():
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0)
    plan = autopar.make_plan(model, (2,), (torch.ones(6, 4, 16),), strategy="dp", outputs="sharded")
    assert {collective.phase for collective in plan.collectives} == {"backward"}


def test_the_printed_plan_folds_blocks_and_explains_what_is_whole():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12)))

        def forward(self, x):
            return self.blocks(x).median()

    plan = autopar.make_plan(Odd(), (2,), (torch.ones(4, 8),), strategy="dp")
    printed = str(plan)
    assert printed.count("blocks.0-11.weight") == 1 and "blocks.5" not in printed
    assert "all_gather" in printed and "64 B" in printed
    assert "median" in printed and "no rule" in printed and "test_search.py" in printed
    assert plan.wire_bytes == 64 + 12 * 72 * 4
    assert plan.step_seconds > 0 and plan.peak_bytes >= 4 * 12 * 72 * 4
    assert isinstance(plan.graph, torch.fx.GraphModule) and "all_gather" in plan.graph.code


def test_a_mask_that_is_only_causal_is_never_built():
    code = autopar.make_plan(llama(use_cache=False), 2, text(0, padded=False), strategy="dp").graph.code
    assert "enable_gqa = True" in code and "None, 0.0, True" in code and "aten.le" not in code


@pytest.mark.parametrize(
    "allowed",
    [
        lambda q, k: k <= q,
        lambda q, k: (q + 1 > k) & (k > q - 99),
        lambda q, k: (k <= q) & (k > q - 3),
        lambda q, k: k >= q,
        lambda q, k: k <= q + 1,
        lambda q, k: (k <= q) & (k // 4 == q // 4),
        lambda q, k: -k >= -q,
        lambda q, k: (k < 4).expand(6, 6),
        lambda q, k: k < q + 9,
    ],
)
def test_masks_keep_their_meaning(allowed):
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, allowed(torch.arange(6)[:, None], torch.arange(6)))

    x = torch.randn(2, 2, 6, 4)
    graph = autopar.make_plan(Lambda(attend), 1, (x,)).graph
    torch.testing.assert_close(graph(None, x)[0], attend(x))


@pytest.mark.parametrize("seed", range(5))
def test_elimination_over_large_tables_equals_brute_force(seed):
    """At these sizes it drops dominated values first."""
    random, sizes = np.random.default_rng(seed), [40, 41, 42, 43]
    tables = [Table((v,), random.integers(0, 200, sizes[v]) * 1.0) for v in range(4)]
    for pair in [(0, 1), (1, 2), (2, 3), (3, 0)]:
        costs = random.integers(0, 60, [sizes[v] for v in pair]) * 1.0
        costs[random.random(costs.shape) < 0.02 * seed] = np.inf
        tables.append(Table(pair, costs))
    grid = np.indices(sizes, sparse=True)
    least = sum(costs[tuple(grid[v] for v in variables)] for variables, costs, _ in tables).min()
    assert total(tables, minimize(sizes, tables)) == least
