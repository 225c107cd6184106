"""Equal blocks are captured, searched and dry-run once, and only where they are proved equal."""

import collections

import pytest
import torch
import transformers
from common import SLOW, least_memory
from harness import slow
from models import SMALL, bert, gpt2, llama, text
from torch import nn
from torch.utils.checkpoint import checkpoint
from unfolded import block_by_block

import autopar
from autopar.capture.arguments.call import Call
from autopar.cost.presets import PRESETS
from autopar.planner.analyze import Tracing, capture_and_analyze
from autopar.planner.options import Options
from autopar.planner.targets import make_target

DEPTH = 6
SCALES = [1.0, 1.0, 1.0, 1.0, 2.0, 1.0]


class Outer:
    def __init__(self, stack):
        self.stack = stack


class Layer(nn.Module):
    def __init__(self, index, run, outer):
        super().__init__()
        self.linear, self.index, self.run, self.outer = nn.Linear(4, 4), index, run, outer
        self.settings, self.calls = {"scale": SCALES[index]}, 0
        self.zero, self.one = -0.0 if index == 3 else 0.0, 1.0 if index == 3 else 1

    def forward(self, x):
        return self.run(self, self.linear(x))


class Stack(nn.Module):
    def __init__(self, run, change=lambda layers: None):
        super().__init__()
        outer = Outer(self)
        self.layers = nn.ModuleList(Layer(index, run, outer) for index in range(DEPTH))
        change(self.layers)
        self.by_id = {id(layer): scale for layer, scale in zip(self.layers, SCALES, strict=True)}
        self.by_layer = dict(zip(self.layers, SCALES, strict=True))
        self.pending = []

    def forward(self, x):
        self.pending = SCALES[::-1]
        for layer in self.layers:
            x = layer(x)
        return x.sum()


def captured(model, *args, **kwargs):
    target = make_target(model, [(2,)], Options(), PRESETS["cpu"], torch.device("cpu"))
    return capture_and_analyze(target, model, model.forward, Call(args, kwargs), Tracing(model, "auto"))


def outline(found):
    facts = "type", "module", "random", "region", "name"
    return [(x.format_node(), *map(x.meta.get, facts)) for x in found.program.graph.nodes]


def counting(self, x):
    self.calls += 1
    return x


def tie(layers):
    layers[4].linear.weight = layers[1].linear.weight


def own_forward(layers):
    layers[3].linear.forward = lambda x: x.cos()


def plain(self, x):
    return x.tanh()


# What a layer does, what sets some layers apart, and the least number of layers that are still copied.
# The first never serves for others, since its input needs no gradient.
STACKS = {
    "equal": (plain, None, DEPTH - 2),
    "dropout": (lambda self, x: nn.functional.dropout(x, 0.5), None, DEPTH - 2),
    "checkpoint": (lambda self, x: checkpoint(self.linear, x, use_reentrant=False), None, 1),
    "index": (lambda self, x: x / (self.index + 1), None, 0),
    "parity of the index": (lambda self, x: x.sin() if self.index % 2 else x, None, 0),
    "entry of a dict": (lambda self, x: x * self.settings["scale"], None, 3),
    "sign of zero": (lambda self, x: x.copysign(self.zero), None, 3),
    "type of a number": (lambda self, x: x + (x.long() * self.one), None, 3),
    "identity": (lambda self, x: x * 2 if self is self.outer.stack.layers[4] else x, None, 0),
    "lookup by id": (lambda self, x: x * self.outer.stack.by_id[id(self)], None, 0),
    "lookup by object": (lambda self, x: x * self.outer.stack.by_layer[self], None, 0),
    "shared list": (lambda self, x: x * self.outer.stack.pending.pop(), None, 0),
    "counter": (counting, None, 0),
    "frozen layer": (plain, lambda layers: layers[3].requires_grad_(False), 3),
    "no bias": (plain, lambda layers: setattr(layers[3], "linear", nn.Linear(4, 4, bias=False)), 3),
    "eval mode": (lambda s, x: nn.functional.dropout(x, 0.5, s.training), lambda layers: layers[3].eval(), 3),
    "tied weight": (plain, tie, 2),
    "replaced forward": (plain, own_forward, 3),
}


@pytest.mark.parametrize("name", STACKS)
def test_copied_blocks_give_the_graph_that_running_them_gives(name):
    run, change, least = STACKS[name]
    model = Stack(run, *filter(None, [change]))
    copied = captured(model, torch.ones(2, 4))
    with block_by_block():
        traced = captured(model, torch.ones(2, 4))
    assert outline(copied) == outline(traced) and copied.program.has_edits == traced.program.has_edits
    assert copied.program.num_copied_blocks >= least and not traced.program.num_copied_blocks


def test_a_copied_blocks_state_is_guarded():
    model = Stack(lambda self, x: x * self.settings["scale"])
    program = captured(model, torch.ones(2, 4)).program
    assert program.num_copied_blocks and program.state.hold()
    model.layers[2].settings["scale"] = 3.0
    assert not program.state.hold()


def alternating_windows(depth=10):
    sizes = SMALL | {"num_hidden_layers": depth, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 101}
    return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes, sliding_window=4, use_cache=False))


def dense_first(depth=8):
    sizes = SMALL | {"num_hidden_layers": depth, "num_key_value_heads": 2, "vocab_size": 101, "use_cache": False}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0, 1]}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **experts))


def deep_llama():
    return llama(num_hidden_layers=8, use_cache=False)


@pytest.mark.parametrize(
    ("build", "blocks"),
    [(alternating_windows, [[n, n + 1] for n in range(0, 10, 2)]), (dense_first, [[n] for n in range(2, 8)])],
)
def test_a_run_holds_only_blocks_that_are_equal(build, blocks):
    (repeat,) = captured(build(), **text(0, padded=False)).analysis.fold.repeats
    assert [[int(path.rpartition(".")[2]) for path in paths] for paths in repeat.paths] == blocks


@pytest.mark.parametrize(
    ("build", "mesh", "options"),
    [
        (deep_llama, (2,), {"strategy": "zero3", "recompute": True}),
        slow(deep_llama, (2, 2), {"hardware": SLOW}),
        slow(deep_llama, (2, 2), {"strategy": ("zero1", "sp"), "compile": True}),
        slow(lambda: llama(num_hidden_layers=24, use_cache=False), (6,), {"strategy": "pipeline"}),
        slow(deep_llama, (2,), {"strategy": "zero3", "accumulation": 2}),
        slow(lambda: gpt2(0.1, n_layer=8, use_cache=False), (3,), {"hardware": SLOW}),
        slow(lambda: bert(num_hidden_layers=8), (2, 2), {"strategy": "2d"}),
        slow(alternating_windows, (2,), {"strategy": "1d"}),
        slow(dense_first, (2,), {"strategy": "ep"}),
    ],
)
def test_planning_equal_blocks_once_finds_as_good_a_plan(build, mesh, options):
    def figures():
        plan, sent = autopar.make_plan(build(), mesh, text(0, rows=12, padded=False), **options), collections.Counter()
        for each in plan.collectives:
            sent[each.kind, each.axes] += each.sent_bytes
        return plan, plan.step_seconds, plan.peak_bytes, sent

    plan, *once = figures()
    with block_by_block():
        _, *each = figures()
    assert any(x.name == "plan equal blocks once" and x.applied for x in plan.optimizations) and plan.wire_bytes
    assert once == [
        pytest.approx(each[0], rel=1e-3),
        pytest.approx(each[1], rel=0.01),
        pytest.approx(each[2], rel=1e-3),
    ]


@pytest.mark.parametrize("share", [slow(0.2), slow(0.7)])
def test_the_same_holds_under_a_memory_limit(share):
    model, batch, options = deep_llama(), text(0, rows=16, length=48, padded=False), {"accumulation": 1}
    least, most = least_memory(model, 4, batch, **options), autopar.make_plan(model, 4, batch, **options).peak_bytes
    options["memory_limit"] = limit = round(least + share * (most - least))
    plan = autopar.make_plan(model, 4, batch, **options)
    with block_by_block():
        assert plan.step_seconds <= 1.01 * autopar.make_plan(model, 4, batch, **options).step_seconds
    assert plan.peak_bytes <= limit


def test_a_pin_sets_one_block_apart():
    pins = {"model.layers.4.mlp.up_proj.weight": [torch.distributed.tensor.Shard(1)]}
    plan = autopar.make_plan(deep_llama(), (2,), text(0, padded=False), strategy="dp", pins=pins)
    assert [plan.layouts[f"model.layers.{n}.mlp.up_proj.weight"][0].is_shard() for n in (3, 4, 5)] == [0, 1, 0]
