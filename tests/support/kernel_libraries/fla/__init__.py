"""fla's gated linear attention, which carries a state along each sequence."""

import itertools

import torch
from launching import gradients, jit


def _scan(q, k, v, g, rates, edges):
    outputs = []
    for start, stop in itertools.pairwise([0, q.shape[1]] if edges is None else edges.tolist()):
        state = 0
        for at in range(start, stop):
            decay = (-rates.exp() * torch.nn.functional.softplus(g[:, at])).exp()
            state = state * decay[..., None, None] + k[:, at, :, :, None] * v[:, at, :, None]
            outputs.append((q[:, at, :, None] @ state)[:, :, 0])
    return torch.stack(outputs, 1)


@jit
def scan(out, edges, *inputs):
    out.copy_(_scan(*(x.float() for x in inputs), edges))


@jit
def scan_backward(grad, edges, *tensors):
    for room, value in zip(tensors[5:], gradients(lambda *xs: _scan(*xs, edges), tensors[:5], grad), strict=True):
        room.copy_(value)


class ChunkGatedFunction(torch.autograd.Function):
    """Its tensors have rows, positions and heads. With `cu_seqlens`, all sequences are in one row."""

    @staticmethod
    def forward(ctx, q, k, v, g, A_log, cu_seqlens=None):
        inputs = [x.contiguous() for x in (q, k, v, g, A_log)]
        scan[(q.shape[0] * q.shape[1],)](out := torch.empty_like(inputs[2]), cu_seqlens, *inputs)
        ctx.save_for_backward(cu_seqlens, *inputs)
        return out, None

    @staticmethod
    def backward(ctx, grad, state_grad):
        edges, *inputs = ctx.saved_tensors
        scan_backward[(1,)](grad.contiguous(), edges, *inputs, *(grads := [*map(torch.empty_like, inputs)]))
        return *grads, None
