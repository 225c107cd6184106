"""Compares a parallel model with the unwrapped one under CUDA's autocast."""

import dataclasses

import torch
from harness import Meter, adamw, assert_close, assert_same_gradients, call, loss_of, pair
from torch.utils._pytree import tree_map_only

import autopar
from autopar.cost.hardware import Link
from autopar.cost.presets import PRESETS

RATES = dict.fromkeys(("flops", "half_flops", "tf32_flops", "attention_flops"), 1e7)
# On a slow card even a tiny model is worth each algorithm.
SLOW_CARD = dataclasses.replace(PRESETS["h100"], **RATES, inside=Link(1e-6, 1e6))
SLOW_MEMORY = dataclasses.replace(SLOW_CARD, memory_bandwidth=1e4, inside=Link(1e-6, 1e9))  # a fused head pays
# Of the loss and of the gradients. bf16 keeps 8 bits and fp16 11, and the two models round at different places.
TOLERANCES = {None: (2e-4, 2e-4), torch.bfloat16: (2e-3, 5e-2), torch.float16: (4e-4, 8e-3)}


def on_card(batch):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, batch)


def pair_on_card(build, mesh=None, **options):
    model, reference = pair(build, mesh, **{"hardware": "h100"} | options)
    return model, reference.cuda()


def autocast(dtype):
    return torch.autocast("cuda", dtype, enabled=dtype is not None)


def go_back(model, batch, dtype, scale=1.0, steps=True):
    """Forward and backward, through `train_step` if the model is parallel and `steps`."""
    if steps and hasattr(model, "_autopar") and isinstance(batch, dict):
        with autocast(dtype):
            return autopar.train_step(model, **batch, loss_scale=scale)
    with autocast(dtype):
        loss = loss_of(call(model, batch))
    (loss * scale).backward()
    return loss.detach()


def assert_same_step(model, reference, batch, dtype, steps=True):
    """Returns the share of the FLOPs that this rank has done."""
    meters, losses, batch = (Meter(), Meter()), [], on_card(batch)
    for each, meter in zip((model, reference), meters, strict=True):
        each.zero_grad()
        with meter:
            losses.append(go_back(each, batch, dtype, 1024.0 if dtype == torch.float16 else 1.0, steps))
    assert_close(*losses, "the loss", tolerance=TOLERANCES[dtype][0])
    assert_close_gradients(model, reference, dtype)
    return meters[0].flops / max(meters[1].flops, 1)


def assert_close_gradients(model, reference, dtype):
    """A gradient that is zero but for rounding is compared at the scale of the others."""
    largest = max(p.grad.abs().max().item() for p in reference.parameters() if p.grad is not None)
    assert_same_gradients(model, reference, TOLERANCES[dtype][1], floor=(1e-2 if dtype else 1e-3) * largest)


def train_with_scaler(model, reference, make_batch, dtype, fused=None):
    """Three steps with clipping. In fp16 the first overflows and is skipped. Returns the last one's share of FLOPs."""
    enabled = dtype == torch.float16
    scalers = [torch.amp.GradScaler(init_scale=2.0**30, backoff_factor=2.0**-20, enabled=enabled) for _ in range(2)]
    optimizers = [adamw(each, fused=fused) for each in (model, reference)]
    for step in range(3):
        batch, meters, losses, norms = on_card(make_batch(step)), (Meter(), Meter()), [], []
        for each, optimizer, scaler, meter in zip((model, reference), optimizers, scalers, meters, strict=True):
            optimizer.zero_grad()
            with meter if step == 2 else torch.enable_grad():
                losses.append(go_back(each, batch, dtype, scaler.scale(torch.ones((), device="cuda"))))
            scaler.unscale_(optimizer)
            norms.append(torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5))
        assert_close(*losses, f"the loss of step {step}", tolerance=TOLERANCES[dtype][0])
        assert [bool(norm.isfinite()) for norm in norms] == [step > 0 or not enabled] * 2
        if step == enabled:  # after an update, the weights differ by more than the kernels' rounding
            assert_close(*norms, "the norm", tolerance=TOLERANCES[dtype][1])
            assert_close_gradients(model, reference, dtype)
        for optimizer, scaler in zip(optimizers, scalers, strict=True):
            scaler.step(optimizer)
            scaler.update()
    assert scalers[0].get_scale() == scalers[1].get_scale() == (1024 if enabled else 1)
    return meters[0].flops / meters[1].flops
