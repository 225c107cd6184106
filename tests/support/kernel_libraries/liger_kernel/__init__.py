"""Liger's functions for a Llama. As the real ones, they overwrite arguments, saved tensors and incoming gradients."""

import torch
from launching import gradients, jit
from torch.nn import functional as F


def _norm(x, weight, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


@jit
def rms_norm(out, x, weight, eps):
    out.copy_(_norm(x.float(), weight, eps))


@jit
def rms_norm_backward(grad, weight_grad, x, weight, eps):
    for room, value in zip((grad, weight_grad), gradients(lambda *xs: _norm(*xs, eps), (x, weight), grad), strict=True):
        room.copy_(value)


class LigerRMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, X, W, eps):
        X, ctx.eps = X.contiguous(), eps
        rms_norm[(X.numel() // len(W),)](out := torch.empty_like(X), X, W, eps)
        ctx.save_for_backward(X, W)
        return out

    @staticmethod
    def backward(ctx, grad):
        (X, W), grad = ctx.saved_tensors, grad.contiguous()
        rms_norm_backward[(1,)](grad, weight_grad := torch.empty_like(W), X, W, ctx.eps)
        return grad, weight_grad, None


@jit
def swiglu(out, a, b):
    out.copy_(F.silu(a.float()) * b)


@jit
def swiglu_backward(grad, a, b):
    for room, value in zip((a, b), gradients(lambda a, b: F.silu(a) * b, (a.clone(), b.clone()), grad), strict=True):
        room.copy_(value)


class LigerSiLUMulFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        a, b = a.contiguous(), b.contiguous()
        swiglu[(a.numel() // a.shape[-1],)](out := torch.empty_like(a), a, b)
        ctx.save_for_backward(a, b)
        return out

    @staticmethod
    def backward(ctx, grad):
        swiglu_backward[(1,)](grad.contiguous(), *ctx.saved_tensors)
        return ctx.saved_tensors


@jit
def rope(q, k, cos, sin, sign):
    for x in (q, k):
        first, second = x.float().chunk(2, -1)
        x.copy_(x * cos[:, :, None] + sign * torch.cat([-second, first], -1) * sin[:, :, None])


def _rotated(q, k, cos, sin, sign):
    q, k = (x.transpose(1, 2).contiguous() for x in (q, k))
    rope[(q.shape[0] * q.shape[1],)](q, k, cos.contiguous(), sin.contiguous(), sign)
    return q.transpose(1, 2), k.transpose(1, 2)


class LigerRopeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin):
        ctx.save_for_backward(cos, sin)
        return _rotated(q, k, cos, sin, 1)

    @staticmethod
    def backward(ctx, q_grad, k_grad):
        return *_rotated(q_grad, k_grad, *ctx.saved_tensors, -1), None, None


@jit
def cross_entropy(logits, target, losses, hits, ignore_index, divisor):
    """Leaves the gradient in the logits' place."""

    def rows(x):
        return F.cross_entropy(x, target, ignore_index=ignore_index, reduction="none") / divisor

    losses.copy_(rows(logits.float()))
    hits.copy_(logits.argmax(-1) == target)
    logits.copy_(*gradients(rows, [logits.clone()], torch.ones_like(losses)))


class LigerFusedLinearCrossEntropyFunction(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, _input, weight, target, ignore_index=-100, reduction="mean"):
        count, logits = (target != ignore_index).sum().item(), _input @ weight.T
        losses, hits = torch.zeros(2, len(target), device=target.device)
        cross_entropy[(len(target),)](
            logits, target, losses, hits, ignore_index, max(count, 1) if reduction == "mean" else 1
        )
        ctx.save_for_backward((logits @ weight).to(_input.dtype), (logits.T @ _input).to(weight.dtype))
        return losses.sum(), None, hits.sum() / count

    @staticmethod
    def backward(ctx, grad, *unused):
        return *(x * grad for x in ctx.saved_tensors), None, None, None
