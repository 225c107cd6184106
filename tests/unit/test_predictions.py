"""The model of time and memory, for GPUs that are not there."""

import dataclasses
import json
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from models import Lambda, llama
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import autopar
from autopar.cost.hardware import Hardware, Link
from autopar.cost.presets import PRESETS, nearest_preset, network
from autopar.cost.products import occupancy
from autopar.util.scopes import temporarily
from autopar.util.units import format_seconds

H100, WIDTH = PRESETS["h100"], 4096


def mlp_plan(mesh=1, rows=8192, dtype=torch.float32, **options):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)).to(dtype)
        x = torch.empty(rows, WIDTH, dtype=dtype)
    return autopar.make_plan(model, mesh, (x,), **{"hardware": H100, "outputs": "sharded"} | options)


def test_a_ring_leaves_a_host_through_all_of_its_cards():
    slow = dataclasses.replace(H100, between=network(100))
    card = slow.between.bandwidth
    assert slow.link((64,), (0,), "all_gather").bandwidth == 8 * card
    assert slow.link((8, 8), (0,), "all_gather").bandwidth == card  # eight such rings share the host
    assert slow.link((16, 4), (0,), "all_gather").bandwidth == 2 * card
    assert H100.link((64,), (0,), "all_gather").bandwidth == pytest.approx(8 * H100.between.bandwidth)
    assert slow.link((64,), (0,)).bandwidth == card
    assert slow.link((64,), (0,), "all_to_all").bandwidth == pytest.approx(card * 63 / 56)


def test_zero3_is_about_as_fast_on_eight_hosts_as_on_one():
    one, eight = (mlp_plan(n, 8192 * n, torch.bfloat16, strategy="zero3").step_seconds for n in (8, 64))
    assert one < eight < 1.1 * one


def test_only_a_hosts_sum_crosses_hosts():
    plan, size = mlp_plan((4, 8), strategy="zero3"), 4 * 2 * (WIDTH + 1) * WIDTH
    sums = [x for x in plan.collectives if x.kind == "reduce_scatter"]
    assert sum(x.sent_bytes for x in sums if x.axes == (1,)) == size * 7 / 8
    assert sum(x.sent_bytes for x in sums if x.axes == (0,)) == size / 8 * 3 / 4


def test_a_product_pays_for_partial_tiles_and_waves():
    assert occupancy(1, 12 * 128, 11 * 128, 4096, 132) == 1
    assert occupancy(1, 12 * 128 + 1, 11 * 128, 4096, 132) == pytest.approx(0.5, abs=0.01)
    assert occupancy(1, 128, 128, 132 * 512, 132) == 1  # the sum is split instead
    assert occupancy(1, 5, 7, 9, 0) == 1


def attention_seconds(attend, length=16384):
    x = torch.empty(1, 32, length, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    return autopar.make_plan(Lambda(lambda x: attend(x, x, x).sum()), 1, (x,), hardware=H100).step_seconds


def within(window, queries, keys):
    return (keys <= queries) & (keys > queries - window)


def test_attention_costs_what_its_mask_shows():
    def masked(window):
        def attend(*qkv):
            positions = torch.arange(16384)
            return F.scaled_dot_product_attention(*qkv, within(window, positions[:, None], positions[None]))

        return attention_seconds(attend)

    full = attention_seconds(F.scaled_dot_product_attention)
    causal = attention_seconds(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))
    assert full == pytest.approx(3.5 * 4 * 32 * 128 * 16384**2 / H100.attention_flops, rel=0.05)
    assert causal == pytest.approx(full / 2, rel=0.05) == masked(16384)
    assert masked(512) < masked(2048) < causal


def test_flex_attention_costs_the_blocks_that_its_mask_shows():
    def seconds(window):
        mask = create_block_mask(lambda b, h, q, k: within(window, q, k), None, None, 4096, 4096, device="cpu")
        return attention_seconds(lambda *qkv: flex_attention(*qkv, block_mask=mask), 4096)

    assert seconds(256) < 0.6 * seconds(4096)


def test_tf32_counts_if_the_script_allows_it():
    with temporarily(torch.backends.cuda.matmul, "fp32_precision", "tf32"):
        fast = mlp_plan()
    slow = mlp_plan()
    assert (slow.work.precision, fast.work.precision) == ("float32", "tf32")
    assert 4 < slow.step_seconds / fast.step_seconds < H100.tf32_flops / H100.flops


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_autocast_for_cuda_counts_without_a_gpu():
    with torch.autocast("cpu", torch.bfloat16):
        expected = mlp_plan()
    with torch.autocast("cuda", torch.bfloat16), pytest.warns(UserWarning, match="takes autocast"):
        plan = mlp_plan()
    assert plan.step_seconds == expected.step_seconds < mlp_plan().step_seconds / 5
    with torch.autocast("cpu", enabled=False):
        assert mlp_plan().work.precision == "float32"
    inside = Lambda(lambda m, x: torch.autocast("cuda", torch.bfloat16)(m.linear)(x), linear=nn.Linear(8, 8))
    assert autopar.make_plan(inside, 1, (torch.ones(2, 8),), hardware=H100).work.precision == "bfloat16"


def test_compiling_saves_the_time_and_memory_of_cheap_operators():
    def one_more_block(compile):
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "use_cache": False}
        with torch.device("meta"):
            models = [llama(**sizes, num_hidden_layers=depth).bfloat16() for depth in (1, 2)]
            batch = dict.fromkeys(("input_ids", "labels"), torch.zeros(16, 1024, dtype=torch.long))
        a, b = (autopar.make_plan(model, 1, batch, hardware=H100, compile=compile) for model in models)
        return b.step_seconds - a.step_seconds, b.memory["activations"] - a.memory["activations"]

    (eager_seconds, eager_bytes), (seconds, size) = map(one_more_block, (False, True))
    # A block keeps its input, two normed values, q, k, v, attention's result, its projection, and three wide values.
    kept = 16 * 1024 * 2 * (6 * 1024 + 2 * 256 + 3 * 4096)
    assert size == pytest.approx(kept, rel=0.1) and eager_bytes > 1.3 * kept
    assert 0.5 * eager_seconds < seconds < 0.9 * eager_seconds


def test_the_optimizer_sets_the_state_that_a_plan_counts(tmp_path):
    names = "adamw", "fused-adamw", "adamw-8bit", "sgd", "adafactor"
    plans = {name: mlp_plan(rows=8, optimizer=name) for name in names}
    shares = [x.memory.get("optimizer state", 0) / x.memory["weights"] for x in plans.values()]
    assert shares == [2, 2, 0.5, 1, 0] and plans["fused-adamw"].peak_bytes < plans["adamw"].peak_bytes
    with pytest.raises(autopar.AutoparError, match=r"optimizer='lion' is not one of 'adamw'"):
        mlp_plan(optimizer="lion")
    plans["sgd"].save(tmp_path / "plan.json")
    loaded = autopar.Plan.load(tmp_path / "plan.json")
    assert (loaded.optimizer, loaded.mfu, loaded.hardware) == ("sgd", plans["sgd"].mfu, H100)


def test_muon_is_priced_by_its_products_and_the_ranks_share_them():
    def extra(ranks):
        options = {"strategy": "zero3", "hardware": dataclasses.replace(H100, op_seconds=0)}
        muon, sgd = (mlp_plan(ranks, 8 * ranks, optimizer=name, **options) for name in ("muon", "sgd"))
        return muon.step_seconds - sgd.step_seconds

    five_iterations = 2 * 5 * 3 * 2 * WIDTH**3 / H100.half_flops  # of three products, for two matrices
    assert extra(1) == pytest.approx(five_iterations, rel=0.1) and extra(2) < 0.7 * extra(1)


def test_a_prediction_comes_with_its_range():
    plan = mlp_plan()
    least, most = plan.step_seconds_range
    assert least < plan.step_seconds < most < 1.5 * least
    assert f"{format_seconds(least)} to {format_seconds(most)}" in str(plan)


def test_a_plan_gives_its_throughput_and_mfu():
    plan = mlp_plan(2, dtype=torch.bfloat16, strategy="dp")
    flops = (2 + 3) * 2 * 8192 * WIDTH**2  # the input needs no gradient
    assert plan.throughput == pytest.approx(4096 / plan.step_seconds)
    assert plan.mfu == pytest.approx(flops / 2 / 989e12 / plan.step_seconds)
    assert f"samples/s a GPU, {plan.mfu:.1%} MFU" in str(plan)


@pytest.mark.parametrize(
    ("card", "preset"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX A1000", None),
        ("Tesla T4", None),
    ],
)
def test_a_card_gets_its_preset_or_a_warning(card, preset, monkeypatch):
    properties = types.SimpleNamespace(name=card, total_memory=123)
    for name, value in {"is_available": True, "current_device": 0, "device_count": 4}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hardware = nearest_preset("cuda")
    assert (hardware.name, hardware.memory, hardware.devices_per_host) == (preset or card, 123, 4)
    assert [card in str(each.message) for each in caught] == ([] if preset else [True])


def test_every_preset_survives_its_file(tmp_path):
    for preset in PRESETS.values():
        preset.save(path := tmp_path / "profile.json")
        assert Hardware.load(path) == preset and json.loads(path.read_text())["version"] == 1


def test_a_batch_of_graphs_exchanges_only_the_rows_at_the_cut():
    """Its many small exchanges are faster than gathering all nodes in each layer, even with the waits."""

    def forward(self, x, edges):
        for layer in self.layers:
            x = layer(x.index_add(0, edges[1], x.index_select(0, edges[0])))
        return x.square().mean()

    cores = {"flops": 84e9, "memory_bandwidth": 29e9, "op_seconds": 22e-6, "inside": Link(36e-5, 2e9)}
    with torch.device("meta"):
        layers = (nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()) for _ in range(4))
        model = Lambda(forward, layers=nn.ModuleList(layers))
        inputs = torch.empty(5200, 256), torch.empty(2, 10400, dtype=torch.int64)
    plan = autopar.make_plan(model, 2, inputs, strategy="dp", hardware=dataclasses.replace(PRESETS["cpu"], **cores))
    assert "needed rows" in str(plan) and plan.wire_bytes < 5200 * 256 * 4 * 2


def test_on_a_cpu_a_lone_small_volume_is_priced_with_the_slow_kernel_that_torch_picks():
    def seconds(depth, hardware):
        with torch.device("meta"):
            model, x = nn.Conv3d(16, 16, 3, padding=1), torch.empty(1, 16, depth, 32, 32)
        return autopar.make_plan(model, 1, (x,), hardware=hardware).step_seconds

    assert seconds(40, PRESETS["cpu"]) > 1.5 * seconds(41, PRESETS["cpu"])
    assert seconds(40, H100) < seconds(41, H100)
    for depth, is_slow in ((40, True), (41, False)):
        x, weight = torch.empty(1, 16, depth, 32, 32), torch.empty(16, 16, 3, 3, 3)
        backend = torch._C._select_conv_backend(x, weight, None, [1] * 3, [1] * 3, [1] * 3, False, [0] * 3, 1)
        assert (backend.name == "Slow3d") == is_slow
