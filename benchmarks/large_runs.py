"""Experts, long context and flex_attention beside their peers on two ranks, and predictions for large runs on H100s."""

import argparse
import dataclasses
import statistics
import time

import common
import peers
import torch
import transformers
from cases import Regime, llama_3
from harness import Meter

import autopar


@dataclasses.dataclass(frozen=True)
class Olmoe(Regime):
    def model(self):
        torch.manual_seed(0)
        sizes = {"hidden_size": self.hidden, "num_hidden_layers": self.layers, "num_attention_heads": self.hidden // 64}
        experts = {"num_experts": 16, "intermediate_size": 512, "num_experts_per_tok": 2}
        config = transformers.OlmoeConfig(**sizes, **experts, vocab_size=self.vocabulary, use_cache=False)
        return transformers.OlmoeForCausalLM(config)


RACES = {
    "experts": (Olmoe(256, 2048, 8, 128, layers=2), ("DDP", "FSDP2"), ("auto", "ep", "dp")),
    "long": (Regime(256, 2048, 1, 3072, layers=2), ("DTensor",), ("auto", "cp")),
}


def race(name, steps):
    regime, theirs, ours = RACES[name]
    contenders = {each: peers.PEERS[each](regime.model()) for each in theirs}
    contenders |= {f"`{each}`": common.ours(regime.model(), strategy=each) for each in ours}
    seconds, rows = common.race(contenders, regime, steps), []
    for label, contender in contenders.items():
        peak = common.peak_bytes(contender, regime.batch())
        if label in theirs:
            rows.append((label, seconds[label], peak, None))
        else:
            with Meter() as meter:
                contender.model(**regime.batch()).loss.backward()
            rows.append((label, seconds[label], peak, (meter.flops, meter.sent)))
    return rows


def print_races(args):
    common.print_header("Job", "Contender", "Step, ms", "Speed", "Peak, MB", "GFLOPs, by rank", "Sent, MB")
    for name, (_, theirs, _) in RACES.items():
        first, second = common.launch(race, 2, name, args.steps)
        best = min(seconds for label, seconds, *_ in first if label in theirs)
        for (label, seconds, peak, counts), (*_, other_peak, others) in zip(first, second, strict=True):
            counted = (
                [f"{counts[0] / 1e9:.1f}, {others[0] / 1e9:.1f}", f"{counts[1] / 1e6:.1f}"] if counts else ["", ""]
            )
            figures = f"{1e3 * seconds:.0f}", f"{best / seconds:.2f}", f"{max(peak, other_peak) / 1e6:.0f}"
            common.print_row(name, label, *figures, *counted)


def ring():
    """One key head, so that the heads cannot be exchanged."""
    torch.manual_seed(0)
    regime = RACES["long"][0]
    config = regime.model().config
    config.num_key_value_heads = 1
    ours = common.ours(transformers.LlamaForCausalLM(config), strategy="cp").unfused()
    peak = common.peak_bytes(ours, regime.batch())
    with Meter() as meter:
        ours.model(**regime.batch()).loss.backward()
    return meter.flops, meter.sent, peak, autopar.get_plan(ours.model).peak_bytes


def print_rings(args):
    common.print_header("Ranks", "Fewest GFLOPs", "Most GFLOPs", "Most sent, MB", "Peak, MB", "Predicted, MB")
    for ranks in (2, 3, 4, 8):
        flops, *sizes = zip(*common.launch(ring, ranks), strict=True)
        counts = (f"{extreme(flops) / 1e9:.2f}" for extreme in (min, max))
        common.print_row(ranks, *counts, *(f"{max(each) / 1e6:.0f}" for each in sizes))


def flex(steps):
    """Without gradients, which torch's own kernel lacks on a CPU."""
    regime, medians = Regime(256, 2048, 4, 256, layers=2), []
    models = [regime.model().eval() for _ in range(2)]
    for model in models:
        model.set_attn_implementation("flex_attention")
    for model in (models[0], autopar.autoparallelize(models[1])):
        seconds = []
        for step in range(3 + steps):
            start = time.perf_counter()
            with torch.no_grad():
                model(**regime.batch(step))
            seconds.append(time.perf_counter() - start)
        medians.append(statistics.median(seconds[3:]))
    return medians, 1 + len(autopar.get_plan(models[1]).breaks)


def print_flex(args):
    common.print_header("One rank, compiled kernel, ms", "`auto` on two ranks, ms", "Graphs")
    medians, graphs = common.launch(flex, 2, args.steps)[0]
    common.print_row(*(f"{1e3 * each:.0f}" for each in medians), graphs)


def qwen3_30b_a3b(rows):
    config = transformers.Qwen3MoeConfig(
        hidden_size=2048, num_hidden_layers=48, num_attention_heads=32, num_key_value_heads=4, head_dim=128,
        moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True, use_cache=False,
    )  # fmt: skip
    with torch.device("meta"):
        ids = torch.zeros(rows, 4096, dtype=torch.long)
        return transformers.Qwen3MoeForCausalLM(config).bfloat16(), {"input_ids": ids, "labels": ids}


MODELS = {"Qwen3-30B-A3B": qwen3_30b_a3b, "Llama-3 8B": lambda rows: llama_3("8B", rows)}
PREDICTIONS = [("Qwen3-30B-A3B", mesh, rows) for rows in (64, 1) for mesh in ((8,), (8, 8))]
PREDICTIONS += [("Llama-3 8B", (8,), rows) for rows in (1, 32)]


def predict(name, mesh, rows):
    model, batch = MODELS[name](rows * torch.Size(mesh).numel())
    start = time.perf_counter()
    plan = autopar.make_plan(model, mesh, batch, hardware="h100", accumulation="auto", memory_limit="80GB")
    microbatches = f"{plan.stages.count} stages" if plan.stages else plan.accumulation
    return microbatches, plan.step_seconds, plan.peak_bytes, time.perf_counter() - start


def print_predictions(args):
    common.print_header(
        "Model", "Mesh", "Rows a GPU", "Microbatches", "Step, s", "Tokens/s a GPU", "Peak, GB", "Planning, s"
    )
    for name, mesh, rows in (PREDICTIONS[number] for number in args.cases):
        microbatches, step, peak, seconds = common.launch(predict, 1, name, mesh, rows, keep_pages=False)[0]
        figures = f"{step:.3f}", f"{rows * 4096 / step:,.0f}", f"{peak / 1e9:.0f}", f"{seconds:.0f}"
        common.print_row(name, " x ".join(map(str, mesh)), rows, microbatches, *figures)


def predict_long_row(ranks, length, offload):
    model, batch = llama_3("8B", 1, length=length)
    plan = autopar.make_plan(model, ranks, batch, hardware="h100", optimizer="fused-adamw", offload=offload)
    return f"{plan.step_seconds:,.0f}", f"{plan.peak_bytes / 1e9:.0f}"


def print_long_rows(args):
    common.print_header("H100s", "Tokens", "`offload`", "Step, s", "Peak, GB")
    for ranks, length, offload in (8, 2 << 20, "activations"), (1, 500_000, "all"):
        figures = common.launch(predict_long_row, 1, ranks, length, offload, keep_pages=False)[0]
        common.print_row(ranks, f"{length:,}", f'`"{offload}"`', *figures)


if __name__ == "__main__":
    tables = {"races": print_races, "rings": print_rings, "flex": print_flex, "predictions": print_predictions}
    tables["long"] = print_long_rows
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--cases", nargs="+", type=int, default=range(len(PREDICTIONS)), help="predictions, by number")
    arguments = parser.parse_args()
    tables[arguments.table](arguments)
