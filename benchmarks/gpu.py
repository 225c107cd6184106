"""Measures on whatever GPUs there are. Without one it rehearses on the CPU, at tiny sizes.

several  the race of step.py, on NCCL
one      a step alone, on NCCL and on two gloo ranks; offload beside FSDP2's; one rank of a 64-GPU Llama-3 8B plan
"""

import argparse
import math
import multiprocessing
import os
import time

import common
import peers
import torch
from cases import Regime, llama_3
from torch.distributed.fsdp import CPUOffloadPolicy

import autopar
from autopar.ir.graph import type_of
from autopar.runtime.comm.collectives import Communicator
from autopar.runtime.step import Step

GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "cpu"
REGIMES = {
    "weights": Regime(4096, 32000, 8, 128, layers=2),
    "activations": Regime(1024, 8192, 16, 2048),
    "vocabulary": Regime(1024, 128000, 8, 512),
}
if not GPUS:
    REGIMES = {"weights": Regime(256, 512, 2, 16, layers=1)}


def build(regime):
    """With TF32, since products in full fp32 would hide all other costs."""
    torch.backends.cuda.matmul.allow_tf32 = True
    with torch.device(DEVICE):
        return regime.model()


def race(regime):
    contenders = {name: wrap(build(regime)) for name, wrap in peers.PEERS.items()}
    return common.race(contenders | {"auto": common.ours(build(regime))}, regime, steps=5, device=DEVICE)


def several(ranks):
    common.print_header("Regime", *(f"{name}, ms" for name in (*peers.PEERS, "auto")), "Speed")
    for name, regime in REGIMES.items():
        *others, ours = common.launch(race, ranks, regime)[0].values()
        common.print_row(name, *(f"{1e3 * s:.1f}" for s in (*others, ours)), f"{min(others) / ours:.2f}")


def beside_plain(regime, options):
    contenders = {"plain": peers.alone(build(regime)), "ours": common.ours(build(regime), **options)}
    seconds = common.race(contenders, regime, steps=5, warmup=2, device=DEVICE)
    return [1e3 * s for s in seconds.values()] + [step_bytes(each, regime) / 1e9 for each in contenders.values()]


def step_bytes(contender, regime):
    """What a step takes of the card, beyond the weights and the optimizer's state."""
    if not GPUS:
        return math.nan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    contender.step({name: x.to(DEVICE) for name, x in regime.batch().items()})
    return torch.cuda.max_memory_allocated() - before


def one():
    common.print_header("Regime", "Ranks", "Unwrapped, ms", "Ours, ms", "Unwrapped, GB", "Ours, GB")
    cases = [(name, "one, NCCL", 1, {}) for name in REGIMES]
    cases += [("weights", "two, gloo, `1d`", 2, {"strategy": "1d"})]
    for name, title, ranks, options in cases:
        common.print_row(
            name, title, *(f"{x:.1f}" for x in common.launch(beside_plain, ranks, REGIMES[name], options)[0])
        )


def offloaded(regime):
    """The bound is what no offload can beat: the compute, or else one copy each way and the fused update."""
    torch.set_num_threads(os.cpu_count())
    contenders = {"plain": peers.alone(build(regime)), "ours": common.ours(build(regime), offload=True)}
    contenders["FSDP2"] = peers.fsdp2(build(regime), offload_policy=CPUOffloadPolicy(pin_memory=bool(GPUS)))
    seconds = common.race(contenders, regime, steps=5, warmup=2, device=DEVICE)
    on_host = torch.zeros(sum(p.numel() for p in contenders["plain"].model.parameters()), pin_memory=bool(GPUS))
    on_host.grad, on_device = torch.zeros_like(on_host, pin_memory=bool(GPUS)), on_host.to(DEVICE, copy=True)
    optimizer, times = torch.optim.AdamW([on_host], fused=True), []
    for _ in range(4):
        start = now()
        on_device.copy_(on_host)
        on_host.grad.copy_(on_device)
        optimizer.step()
        times.append(now() - start)
    bound = max(seconds["plain"], min(times))
    return [1e3 * x for x in (seconds["plain"], min(times), seconds["FSDP2"], seconds["ours"])], seconds["ours"] / bound


def print_offloaded():
    common.print_header("Regime", "Unwrapped, ms", "Copies and update, ms", "FSDP2, ms", "Ours, ms", "Ours / bound")
    for name, regime in REGIMES.items():
        times, ratio = common.launch(offloaded, 1, regime)[0]
        common.print_row(name, *(f"{x:.1f}" for x in times), f"{ratio:.2f}")


def now():
    if GPUS:
        torch.cuda.synchronize()
    return time.perf_counter()


def one_rank_of_many(mesh=(8, 8)):
    """The first rank's graph runs on a network that sends nothing, so its values mean nothing."""
    model, batch = llama_3("8B", 64) if GPUS else llama_3("8B", 8, layers=1, length=8)
    model = model if GPUS else model.float()
    plan = autopar.make_plan(model, mesh, batch, strategy=("zero3", "sp"), device=DEVICE)
    world, sources = Communicator(mesh, (0,) * len(mesh), torch.device(DEVICE), direct=False), []
    for node in plan.graph.graph.find_nodes(op="placeholder")[1:]:
        kind = type_of(node)
        sources.append(torch.zeros(kind.shape, dtype=kind.dtype, device=DEVICE, requires_grad=kind.requires_grad))
    optimizer = torch.optim.AdamW([x for x in sources if x.requires_grad])
    for _ in range(3):
        optimizer.zero_grad()
        if GPUS:
            torch.cuda.reset_peak_memory_stats()
        start = now()
        plan.graph(Step(world), *sources)[0].backward()
        seconds = now() - start
        optimizer.step()
    compute = sum(span.seconds for span in plan.usage.timeline if span.kind in ("forward", "backward"))
    return seconds, compute, torch.cuda.max_memory_allocated() if GPUS else math.nan, plan.peak_bytes


def main():
    # Ranks fork from a process that has loaded the model's code, which must not start CUDA on the way.
    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1")
    multiprocessing.set_forkserver_preload(["autopar", "transformers.models.llama.modeling_llama"])
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print(
        f"{GPUS} x {torch.cuda.get_device_name()}\n" if GPUS else "There is no GPU. This is a rehearsal on the CPU.\n"
    )
    if GPUS != 1:
        several(2 ** int(math.log2(min(GPUS, 8))) if GPUS else 2)
        print()
    if GPUS <= 1:
        one()
        print()
        print_offloaded()
        print()
        common.print_header("Forward and backward, ms", "Predicted", "Peak, GB", "Predicted")
        seconds, compute, *peaks = common.launch(one_rank_of_many, 1)[0]
        common.print_row(f"{1e3 * seconds:.0f}", f"{1e3 * compute:.0f}", *(f"{peak / 1e9:.1f}" for peak in peaks))


if __name__ == "__main__":
    main()
