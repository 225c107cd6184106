"""Small calls that together use every rule. A shape stands for a random tensor that needs a gradient."""

import torch
import torch.nn.functional as F

from autopar.runtime.kernels.quantized import Format, QuantizedLinear, pack

aten = torch.ops.aten


def ints(high, *shape):
    return lambda: torch.randint(high, shape)


def fixed(*shape, low=-1.0):
    return lambda: low + (1 - low) * torch.rand(shape, dtype=torch.float64)


def labels(high, *shape):
    return lambda: torch.randint(high, shape).masked_fill(torch.rand(shape) < 0.3, -100)


def mask(*shape):
    return lambda: (torch.rand(shape) < 0.6).index_fill(-1, torch.tensor(0), True)


CODES = Format((3, 6), [(torch.Size((3, 6)), torch.int8)], lambda parts: parts[0] / 64, dict)


def packed_codes():
    return pack([torch.randint(-128, 128, CODES.shape, dtype=torch.int8)])


def recurrent(op, gates, batch_first):
    def run(x, h, *weights):
        state = [h, h * 0.5] if gates == 4 else h
        return op(x, state, list(weights), False, 1, 0.0, True, False, batch_first)

    return run, (5, 3, 2) if batch_first else (3, 5, 2), (1, 5, 4), (4 * gates, 2), (4 * gates, 4)


def written(x, y):
    x = x * 1
    x[:, 1:3] += y
    x[2] = y[0, 0]
    with torch.no_grad():
        x.clamp_(min=-0.2)
    return x


def attend(**options):
    return lambda q, k, v, m=None: F.scaled_dot_product_attention(q, k, v, m, **options)


X = (5, 4, 6)
SAMPLES = {
    # elementwise
    "arithmetic": (lambda a, b: (-a + b - 2 * b) * a / (b.abs() + 1) + 3, X, (4, 1)),
    "scalars": (lambda a: aten.div.Scalar(aten.mul.Scalar(a, 3), 2).clone() / 4 + a.detach(), X),
    "tagged": (lambda a, b: torch.where(a > b, a.tanh(), b.exp()).clamp(max=1).masked_fill(a < -1, 2), X, (6,)),
    "activations": (lambda a: F.softplus(F.leaky_relu(F.gelu(F.hardswish(F.silu(a))))), X),
    "others": (lambda a, b: (torch.rsub(a, b), a.detach() // 0.3, a.masked_fill(b > 0, b[0, 0, 0])), X, X),
    "prelu": (F.prelu, X, (4,)),
    "cast": (lambda a: a.float().double(), X),
    "random": (lambda a, b: F.dropout(a, 1.0) + torch.bernoulli((b > 0).double()), X, fixed(*X)),
    "leaf": (lambda a, b: a * (b + 1).requires_grad_(), X, fixed(*X)),
    "full": (lambda a: a + torch.ones_like(a), X),
    "written": (written, X, (5, 2, 6)),
    "losses": (lambda a, b: (F.mse_loss(a, b), F.smooth_l1_loss(a, b, reduction="sum"), F.huber_loss(a, b)), X, X),
    "margin": (F.soft_margin_loss, X, fixed(*X)),
    "bce": (lambda a, b: F.binary_cross_entropy(a.sigmoid(), b), X, fixed(*X, low=0)),
    "bce logits": (lambda a, b, c: F.binary_cross_entropy_with_logits(a, b, pos_weight=c), X, fixed(*X), fixed(6)),
    # shapes
    "merge": (lambda a: a.reshape(20, 1, 6), X),
    "unmerge": (lambda a: a.reshape(5, 2, 2, 3, 2), X),
    "recut": (lambda a: a.reshape(5, 6, 4), X),
    "recut all": (lambda a: a.reshape(10, 3, 4), X),
    "permute": (lambda a: a.permute(2, 0, 1).transpose(0, -1)[0].t(), X),
    "expand": (lambda a: a.expand(3, 5, 4, 6), (5, 1, 6)),
    "slice": (lambda a: (a[:, 1:], a[..., 3:], a[..., 2:4], a[::2]), X),
    "split": (lambda a: (*a.chunk(3, -1), *a.split([1, 3], 1), *a.unbind(1)), X),
    "cat": (lambda a, b: (torch.cat([a, b], -1), torch.cat([a, b[:2]]), torch.stack([a, b], 2)), X, X),
    "pad": (lambda a: F.pad(a, (0, 0, 1, -1), value=2), X),
    "repeat": (lambda a: a.repeat(2, 1, 3, 2), (5, 1, 6)),
    "reorder": (lambda a: (a.flip(1), a.roll(1, 2), a.tril(), a.triu(1)), X),
    # reductions
    "sum": (lambda a: (a.sum(), a.sum((0, 2)), a.sum(1, keepdim=True), (a > 0).sum(1)), X),
    "mean": (lambda a: (a.mean(), a.mean((0, -1), keepdim=True)), X),
    "extremes": (lambda a: (a.amax(1), a.amin(0), a.argmax(2), a.argmin(), *a.max(1), *a.min(0, True)), X),
    "logic": (lambda a: ((a > 1).any(1), (a > -1).all(2)), X),
    "statistics": (lambda a: (a.logsumexp(1), a.prod(2), a.var(1), a.std(0, keepdim=True), a.norm(dim=2)), X),
    "scans": (lambda a: (a.cumsum(1), a.cumprod(2), F.glu(a)), X),
    "order": (lambda a: (*a.topk(2), *a.sort(1), *a.sort(dim=0, stable=True)), X),
    "softmax": (lambda a: (a.softmax(0), a.log_softmax(-1)), X),
    # products
    "linear": (F.linear, X, (3, 6), (3,)),
    "linear alone": (F.linear, (2,), (5, 2)),
    "addmm": (torch.addmm, (3,), (5, 2), (2, 3)),
    "addmm matrix": (torch.addmm, (5, 1), (5, 4), (4, 3)),
    "mm": (torch.mm, (5, 4), (4, 3)),
    "bmm": (lambda c, a, b: (a.bmm(b), torch.baddbmm(c, a, b, beta=0.5, alpha=2)), (5, 1, 3), X, (5, 6, 3)),
    "matmul": (lambda a, b, c: (a @ b, a @ c, c @ b, c @ c), X, (2, 1, 6, 3), (6,)),
    "conv": (lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1), (2, 3, 5, 5), (4, 3, 3, 3), (4,)),
    "grouped conv": (lambda x, w, b: F.conv1d(x, w, b, groups=2), X, (6, 2, 3), (6,)),
    "transposed conv": (F.conv_transpose1d, X, (4, 3, 2), (3,)),
    "attention": (attend(), (2, 3, 5, 4), (2, 3, 6, 4), (2, 3, 6, 4), mask(2, 1, 5, 6)),
    "biased attention": (attend(scale=0.3), (2, 3, 5, 4), (2, 1, 6, 4), (2, 1, 6, 4), (3, 5, 6)),
    "causal attention": (attend(is_causal=True), (2, 3, 7, 4), (2, 3, 7, 4), (2, 3, 7, 4)),
    "grouped attention": (attend(is_causal=True, enable_gqa=True), (2, 6, 5, 4), (2, 2, 5, 4), (2, 2, 5, 4)),
    "one key head": (attend(enable_gqa=True), (2, 4, 5, 4), (2, 1, 5, 4), (2, 1, 5, 4), mask(2, 4, 5, 5)),
    "lstm": recurrent(aten.lstm.input, 4, True),
    "gru": recurrent(aten.gru.input, 3, False),
    "tanh rnn": recurrent(aten.rnn_tanh.input, 1, True),
    "relu rnn": recurrent(aten.rnn_relu.input, 1, False),
    # layers
    "embedding": (lambda w, i: F.embedding(i, w, padding_idx=3), (7, 4), ints(7, 5, 6)),
    "counted embedding": (lambda w, i: F.embedding(i, w, scale_grad_by_freq=True), (7, 4), ints(7, 5, 6)),
    "cross entropy": (F.cross_entropy, (5, 2, 6), labels(2, 5, 6)),
    "smoothed": (lambda x, t, w: F.cross_entropy(x, t, w, label_smoothing=0.2), (9, 7), labels(7, 9), fixed(7, low=0)),
    "nll": (lambda x, t, w: F.nll_loss(x, t, w), (9, 2), labels(2, 9), fixed(2, low=0)),
    "layer norm": (lambda x, w, b: (F.layer_norm(x, (6,), w, b), F.layer_norm(x, (6,), None, b)), X, (6,), (6,)),
    "wide layer norm": (lambda x, w: F.layer_norm(x, (4, 6), w), X, (4, 6)),
    "narrow layer norm": (lambda x: F.layer_norm(x, (2,)), (5, 2)),
    "rms norm": (lambda x, w: (F.rms_norm(x, (6,), w, 1e-6), F.rms_norm(x, (6,))), X, (6,)),
    "spelt-out rms norm": (
        lambda x, w: (w * (x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt()), (x.pow(2).mean(2, True) + 0.1).rsqrt() * x),
        X,
        (6,),
    ),
    "rotation": (lambda x, c, s: x * c + torch.cat([-x[..., 3:], x[..., :3]], -1) * s, X, fixed(4, 6), fixed(4, 6)),
    "experts": (
        lambda x, w, ends: torch._grouped_mm(x.float(), w.float(), ends).double(),
        (7, 4),
        (3, 4, 8),
        lambda: torch.tensor([2, 2, 7], dtype=torch.int32),
    ),
    "quantized linear": (lambda x, packed: QuantizedLinear.apply(x, packed, CODES), X, packed_codes),
    "depthwise": (
        lambda x, w, b: F.conv2d(x.float(), w.float(), b.float(), 1, (2, 1), 1, 4).double(),
        (3, 4, 6, 7),
        (4, 1, 5, 4),
        (4,),
    ),
    "empty part": (lambda x: torch.cat([x.sin(), x[..., 6:]], -1), X),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), X, (4,), (4,)),
    "batch norm": (lambda x, m, v, w: F.batch_norm(x, m, v, w), X, fixed(4), fixed(4, low=0.1), (4,)),
    "1d": (lambda x: [F.pad(x, (1, 1), m) for m in ("reflect", "replicate")], X),
    "2d": (lambda x: [F.pad(x, (1, 1, 1, 1), m) for m in ("reflect", "replicate")], (3, 2, 4, 4)),
    "resize 1d": (lambda x: [F.interpolate(x, 9, mode=m) for m in ("nearest", "linear")], X),
    "resize 2d": (lambda x: [F.interpolate(x, 6, mode=m) for m in ("nearest", "bilinear", "bicubic")], (3, 2, 4, 4)),
    "pool": (lambda x: (F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3), F.max_pool2d(x, 2)), (3, 2, 4, 4)),
    "more 2d": (lambda x: (F.adaptive_max_pool2d(x, 3), F.pixel_shuffle(F.pixel_unshuffle(x, 2), 2)), (3, 2, 4, 4)),
    "3d": (lambda x: (F.avg_pool3d(x, 2), F.adaptive_avg_pool3d(x, 3), F.max_pool3d(x, 2)), (3, 2, 4, 4, 4)),
    "resize 3d": (lambda x: F.interpolate(x, 3), (3, 2, 2, 2, 2)),
    # indexing
    "gather": (lambda x, i, j: (x.gather(1, i), x.gather(2, j)), X, ints(4, 5, 7, 6), ints(6, 3, 4, 2)),
    "scatter": (lambda x, i, s: (x.scatter(1, i, s), x.scatter(1, i, 2.0)), X, ints(4, 5, 1, 6), (5, 1, 6)),
    "scatter add": (lambda x, i, s: x.scatter_add(2, i, s), X, ints(6, 5, 3, 8), (5, 3, 8)),
    "index select": (lambda x, i: x.index_select(1, i), X, ints(4, 7)),
    "index": (lambda x, i, j: (x[i], x[:, i, j], x[i, :, j]), X, ints(4, 3, 1), ints(6, 2)),
}


def arguments(specs):
    return [spec() if callable(spec) else torch.randn(spec, dtype=torch.float64, requires_grad=True) for spec in specs]
