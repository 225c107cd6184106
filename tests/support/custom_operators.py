"""Operators that have no written rule. Each takes an input and a weight."""

import torch


def function(forward, backward):
    """From a forward that gets the operands, and a backward that gets the gradient and the operands."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *xs):
            ctx.save_for_backward(*xs)
            return forward(*xs)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom.apply


def product_gradients(grad, x, w):
    return grad @ w, grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1])


def product(x, w):
    return x @ w.T


@torch.library.custom_op("tests::gated", mutates_args=())
def gated(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return (x @ w.T).sin()


gated.register_fake(lambda x, w: x.new_empty(*x.shape[:-1], w.shape[0]))
gated.register_autograd(
    lambda ctx, grad: product_gradients(grad * product(*ctx.saved_tensors).cos(), *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("tests::foreign", mutates_args=())
def foreign(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() @ w.detach().numpy().T)


foreign.register_fake(lambda x, w: x.new_empty(*x.shape[:-1], w.shape[0]))
foreign.register_autograd(
    lambda ctx, grad: product_gradients(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

SPLIT = {
    "a product": function(product, product_gradients),
    "a straight-through rounding": function(lambda x, w: product(x, (w * 8).round() / 8), product_gradients),
    "a clipped gradient": function(product, lambda g, x, w: product_gradients(g.clamp(-1e-3, 1e-3), x, w)),
    "a centred row": function(lambda x, w: product(x - x.mean(-1, True), w), product_gradients),
    "a custom_op": gated,
}
# Each of these would pass a probe on some sample values, and give wrong numbers if its rows were split.
WHOLE_BATCH = {
    "a mean over the batch": function(lambda x, w: product(x - x.mean(0), w), product_gradients),
    "the batch's size": function(lambda x, w: product(x, w) / x.shape[0], product_gradients),
    "a rare branch": function(lambda x, w: product(x, w) * (2 if x.shape[0] < 3 else 1), product_gradients),
    "a lone row": function(lambda x, w: product(x, w) * (2 if x.shape[0] == 1 else 1), product_gradients),
    "a rare value": function(lambda x, w: product(x, w) * (1 + (x.amax() > 2.2)), product_gradients),
    "a position": function(lambda x, w: product(x, w) + torch.arange(x.shape[0])[:, None, None], product_gradients),
    "a normed gradient": function(product, lambda g, x, w: product_gradients(g / g.norm(), x, w)),
    "a clipped weight gradient": function(
        product, lambda g, x, w: (g @ w, product_gradients(g, x, w)[1].clamp(-1e-2, 1e-2))
    ),
    "a decayed weight": function(product, lambda g, x, w: (g @ w, product_gradients(g, x, w)[1] + w)),
    "another library": foreign,
}
