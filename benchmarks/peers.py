"""The plans that people apply by hand. Each takes a model, and whether to compile it."""

import torch
import torch.distributed as dist
from common import Contender
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp


def _mesh(model):
    return init_device_mesh(model.device.type, (dist.get_world_size(),))


def _blocks(model):
    """The members of the model's first list of modules."""
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def alone(model, compile=False):
    return Contender(torch.compile(model, dynamic=False) if compile else model)


def ddp(model, compile=False):
    wrapped = torch.nn.parallel.DistributedDataParallel(alone(model, compile).model, gradient_as_bucket_view=True)
    return Contender(wrapped, own_rows=True)


def ddp_zero(model, compile=False):
    contender = ddp(model, compile)
    contender.optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-4, fused=True)
    return contender


def fsdp2(model, compile=False, **options):
    if compile:
        for block in _blocks(model):  # as torchtitan does, since hooks between the blocks would break one graph
            block.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    mesh = _mesh(model)
    for module in (*_blocks(model), model):
        fully_shard(module, mesh=mesh, **options)
    return Contender(model, own_rows=True)


def _llama_plan():
    """One input copy for Q, K and V, and one for the MLP."""
    whole = Replicate()
    plan = {
        "model.embed_tokens": tp.RowwiseParallel(input_layouts=whole),
        "model.layers.*.self_attn": tp.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": whole}, desired_input_kwarg_layouts={"hidden_states": whole}
        ),
        "model.layers.*.mlp": tp.PrepareModuleInput(input_layouts=whole, desired_input_layouts=whole),
    }
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"):
        plan[f"model.layers.*.{name}_proj"] = tp.ColwiseParallel()
    return plan | {f"model.layers.*.{name}_proj": tp.RowwiseParallel() for name in ("self_attn.o", "mlp.down")}


def _with_adapters(plan):
    """An adapter's wide matrix is split as its base layer is, and its other one as far as that needs."""
    adapted = {}
    for path, style in plan.items():
        if not path.endswith("_proj"):
            adapted[path] = style
        elif isinstance(style, tp.ColwiseParallel):
            first = tp.ColwiseParallel(output_layouts=Replicate())
            adapted |= {f"{path}.base_layer": style, f"{path}.lora_A.*": first, f"{path}.lora_B.*": style}
        else:
            adapted |= {f"{path}.base_layer": style, f"{path}.lora_A.*": style}
    return adapted


def _bert_plan():
    plan = {"bert.embeddings.word_embeddings": tp.RowwiseParallel(input_layouts=Replicate())}
    layers = "bert.encoder.layer.*"
    plan[f"{layers}.attention.self"] = tp.PrepareModuleInput(
        input_layouts=Replicate(), desired_input_layouts=Replicate()
    )
    for name in ("attention.self.query", "attention.self.key", "attention.self.value", "intermediate.dense"):
        plan[f"{layers}.{name}"] = tp.ColwiseParallel()
    return plan | {f"{layers}.{name}.dense": tp.RowwiseParallel() for name in ("attention.output", "output")}


def _gpt2_plan(model):
    """Its products become linears, and the fused QKV is reordered so that a rank's rows are its own heads of each."""
    ranks = dist.get_world_size()
    for block in _blocks(model):
        for tensor in block.attn.c_attn.parameters():
            tensor.data = tensor.data.unflatten(-1, (3, ranks, -1)).transpose(-3, -2).flatten(-3)
        block.attn.split_size //= ranks
        for owner, name in ((block.attn, "c_attn"), (block.attn, "c_proj"), (block.mlp, "c_fc"), (block.mlp, "c_proj")):
            old = getattr(owner, name)
            setattr(owner, name, new := torch.nn.Linear(*old.weight.shape))
            new.weight.data, new.bias.data = old.weight.data.T.contiguous(), old.bias.data
    plan = {"transformer.wte": tp.RowwiseParallel(input_layouts=Replicate())}
    plan |= {f"transformer.h.*.{name}": tp.ColwiseParallel() for name in ("attn.c_attn", "mlp.c_fc")}
    return plan | {f"transformer.h.*.{name}.c_proj": tp.RowwiseParallel() for name in ("attn", "mlp")}


def dtensor(model, compile=False, gathers_logits=False):
    """Megatron's plan, with a loss that never gathers the logits."""
    if is_adapted := hasattr(model, "peft_config"):
        model = model.get_base_model()
    layer = model.get_output_embeddings()
    tied = layer.weight is model.get_input_embeddings().weight
    plan = (
        _gpt2_plan(model)
        if hasattr(model, "transformer")
        else _bert_plan()
        if hasattr(model, "bert")
        else _llama_plan()
    )
    head = {"output_layouts": Replicate() if gathers_logits else Shard(-1), "use_local_output": gathers_logits}
    plan[next(name for name, module in model.named_modules() if module is layer)] = tp.ColwiseParallel(**head)
    tp.parallelize_module(model, _mesh(model), _with_adapters(plan) if is_adapted else plan)
    if tied:
        layer.weight = model.get_input_embeddings().weight
    if compile:  # block by block, its backward pass fails in torch 2.13
        model.base_model.compile(dynamic=False)
    return Contender(model, context=tp.loss_parallel)


PEERS = {"DDP": ddp, "DDP + ZeRO": ddp_zero, "FSDP2": fsdp2, "DTensor": dtensor}
