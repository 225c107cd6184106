"""The models, peers and timing that the benchmarks share."""

import contextlib
import dataclasses
import itertools
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp

import autopar

DOCS = Path(__file__).parents[1] / "docs"


@dataclasses.dataclass(frozen=True)
class Regime:
    """A Llama with heads of 64 and an MLP 2.75 times as wide as the hidden size."""

    hidden: int
    vocabulary: int
    rows: int
    length: int
    layers: int = 4

    def model(self):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            hidden_size=self.hidden,
            intermediate_size=self.hidden * 11 // 4,
            num_attention_heads=self.hidden // 64,
            num_hidden_layers=self.layers,
            vocab_size=self.vocabulary,
            max_position_embeddings=self.length,
            use_cache=False,
        )
        return transformers.LlamaForCausalLM(config)

    def batch(self, step=0):
        ids = torch.randint(self.vocabulary, (self.rows, self.length), generator=torch.Generator().manual_seed(step))
        return {"input_ids": ids, "labels": ids}


REGIMES = {
    "small": Regime(256, 2048, 4, 64),
    "weights": Regime(1024, 8192, 2, 64),
    "activations": Regime(256, 2048, 16, 256),
    "vocabulary": Regime(256, 32000, 4, 128),
    "between": Regime(512, 8192, 4, 64),
}


def prepare_environment(keep_pages=True):
    """One thread a rank. With `keep_pages` freed memory stays with the process, so page faults decide no race."""
    os.environ.update(OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error", KINETO_LOG_LEVEL="6")
    if keep_pages:
        os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 36))


def launch(fn, ranks, *args, keep_pages=True):
    prepare_environment(keep_pages)
    return autopar.launch(fn, ranks, *args, timeout=3000)


class Contender:
    def __init__(self, model, own_rows=False, context=contextlib.nullcontext):
        self.model, self.own_rows, self.context = model, own_rows, context
        # A fused optimizer cannot mix plain tensors and DTensors in one group.
        kinds = [[p for p in model.parameters() if isinstance(p, DTensor) == sharded] for sharded in (True, False)]
        self.optimizer = torch.optim.AdamW([{"params": kind} for kind in kinds if kind], lr=1e-4, fused=True)

    def unfused(self):
        """With torch's default AdamW, whose scratch memory a plan counts."""
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        return self

    def step(self, batch):
        if self.own_rows:
            batch = {name: x.chunk(dist.get_world_size())[dist.get_rank()] for name, x in batch.items()}
        with self.context():
            loss = self.model(**batch).loss
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def ours(model, mesh=None, **options):
    return Contender(autopar.autoparallelize(model, mesh, **options))


def ddp(model):
    return Contender(torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), own_rows=True)


def ddp_zero(model):
    contender = ddp(model)
    contender.optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-4, fused=True)
    return contender


def fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return Contender(model, own_rows=True)


def dtensor(model):
    """Megatron's plan: one input copy for Q, K and V and one for the MLP, and a loss that never gathers the logits."""
    whole = Replicate()
    plan = {
        "model.embed_tokens": tp.RowwiseParallel(input_layouts=whole),
        "lm_head": tp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
        "model.layers.*.self_attn": tp.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": whole}, desired_input_kwarg_layouts={"hidden_states": whole}
        ),
        "model.layers.*.mlp": tp.PrepareModuleInput(input_layouts=whole, desired_input_layouts=whole),
    }
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"):
        plan[f"model.layers.*.{name}_proj"] = tp.ColwiseParallel()
    for name in ("self_attn.o", "mlp.down"):
        plan[f"model.layers.*.{name}_proj"] = tp.RowwiseParallel()
    tp.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    return Contender(model, context=tp.loss_parallel)


def race(contenders, regime, steps, warmup=3):
    """Each contender's median seconds a step, taking turns step by step. Stops if their losses disagree."""
    seconds = {name: [] for name in contenders}
    for step in range(warmup + steps):
        batch, losses = regime.batch(step), {}
        for name, contender in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            loss = contender.step(batch)
            seconds[name].append(time.perf_counter() - start)
            loss = loss.full_tensor() if isinstance(loss, DTensor) else loss
            dist.all_reduce(loss)
            losses[name] = float(loss) / dist.get_world_size()
        if max(losses.values()) - min(losses.values()) > 2e-4 * min(losses.values()):
            raise AssertionError(f"The losses of step {step} disagree: {losses}")
    times = torch.tensor([seconds[name][warmup:] for name in contenders])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return {name: statistics.median(row) for name, row in zip(contenders, times.tolist(), strict=True)}


def peak_bytes(contender, batch):
    """Weights, buffers and optimizer state, plus the most that the allocator hands out during a step."""
    contender.step(batch)
    state = [x for each in contender.optimizer.state.values() for x in each.values()]
    tensors = [*contender.model.parameters(), *contender.model.buffers(), *state]
    storages = [(x.to_local() if isinstance(x, DTensor) else x).untyped_storage() for x in tensors]
    with torch.profiler.profile(profile_memory=True) as profile:
        contender.step(batch)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    levels = itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) + max(levels)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))
