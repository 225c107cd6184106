"""Small calls that together use every rule. A shape stands for a random tensor that needs a gradient."""

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor
from torch.nn.utils import rnn

from autopar.runtime.kernels.quantized import Format, QuantizedLinear, pack

aten = torch.ops.aten
old_cholesky = getattr(aten, "cholesky", torch.linalg.cholesky)  # removed in torch 2.14


def ints(high, *shape):
    return lambda: torch.randint(high, shape)


def fixed(*shape, low=-1.0):
    return lambda: low + (1 - low) * torch.rand(shape, dtype=torch.float64)


def labels(high, *shape):
    return lambda: torch.randint(high, shape).masked_fill(torch.rand(shape) < 0.3, -100)


def grouped(x, w, ends):
    """torch's kernel takes no fp64, so on real tensors this is a loop."""
    if isinstance(x, FakeTensor):
        return F.grouped_mm(x, w.mT, offs=ends)
    return torch.cat([rows @ each.T for rows, each in zip(x.tensor_split(ends.tolist()), w, strict=False)])


def mixture(x, up, bias, down, gates, scores):
    choices = scores.topk(2).indices.flatten()
    experts, order = choices.sort()
    ends = choices.float().histc(3, 0, 2).int().cumsum(0, dtype=torch.int32)
    a, b = (grouped(x[order // 2], up, ends) + bias[experts]).chunk(2, 1)
    y = grouped(a * b.sigmoid(), down, ends)
    return (y[order.argsort()].view(6, 2, 4) * gates[..., None]).sum(1), ends.double()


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


def written_parts(z):
    z[:, 1:3] *= 1j
    z[0] = z[1] * 2
    z.imag.mul_(3)
    return z


def attend(**options):
    return lambda q, k, v, m=None: F.scaled_dot_product_attention(q, k, v, m, **options)


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-1], dtype=a.dtype)


def gradient_of(function):
    """The operators of its backward formula, as a `forward` that takes a gradient runs them."""

    def run(*xs):
        wanted = [x for x in xs if x.requires_grad]
        return torch.autograd.grad(function(*xs).sin().sum(), wanted, create_graph=True)

    return run


def bagged(**options):
    offsets = lambda: torch.tensor([0, 2, 2, 5, 9])  # noqa: E731
    return (
        lambda w, i, o, s=None: F.embedding_bag(i, w, o, per_sample_weights=s, **options),
        (7, 4),
        ints(7, 11),
        offsets,
    )


def packed_steps(x, lengths, h, *weights):
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    data, *states = torch.lstm(packed.data, packed.batch_sizes, [h, h * 2], weights, False, 1, 0.0, True, False)
    return *rnn.pad_packed_sequence(rnn.PackedSequence(data, *packed[1:]), padding_value=2, total_length=6), *states


def factored(a, b):
    lu, pivots = torch.linalg.lu_factor(a)
    return torch.linalg.lu_solve(lu, pivots, b), *torch.lu_unpack(lu, pivots), *torch.linalg.lu(a)


def without_gradients(a, b):
    reflectors, scales = torch.geqrf(a)
    factors, pivots = torch.linalg.ldl_factor(positive(a))
    return (
        torch.ormqr(reflectors, scales, b),
        torch.linalg.householder_product(reflectors, scales),
        torch.linalg.ldl_solve(factors, pivots, b),
    )


def unpooled(pool, unpool):
    return lambda x: unpool(*pool(x, 2, return_indices=True), 2)


def numbers(*values):
    return lambda: torch.tensor(values)


X, SQUARES, IMAGES, VOLUMES = (5, 4, 6), (4, 2, 3, 3), (2, 2, 7, 8), (2, 2, 5, 4, 4)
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
    "mixture": (mixture, (6, 4), (3, 16, 4), (3, 16), (3, 4, 8), (6, 2), lambda: torch.rand(6, 3)),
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
    "scatter reduce": (
        lambda x, i, s: x.scatter_reduce(1, i, s, "amax", include_self=False),
        X,
        ints(4, 5, 3, 6),
        (5, 3, 6),
    ),
    "old scatters": (
        lambda x, i: (x.scatter(1, i, x, reduce="add"), x.scatter(1, i, 2, reduce="add")),
        fixed(*X),
        ints(4, *X),
    ),
    "spelt-out index add": (lambda x, i, s: x.scatter_add(0, i[:, None].expand_as(s), s), (5, 4), ints(5, 9), (9, 4)),
    "index add": (lambda x, i, s: (x.index_add(1, i, s, alpha=2), i.index_add(0, i, i)), X, ints(4, 7), (5, 7, 6)),
    "index writes": (
        lambda x, i, s: (
            x.index_copy(1, i, s),
            x.index_reduce(1, i, s, "mean"),
            x.index_fill(1, i, 2),
            x.index_fill(1, i, s[0, 0, 0]),
        ),
        X,
        numbers(3, 1),
        (5, 2, 6),
    ),
    "index put": (
        lambda x, i, j, s: (x.index_put((i, j), s, True), aten.index_put(x, [None, i[:1, 0]], s[0, 0])),
        X,
        ints(4, 7, 1),
        ints(4, 3),
        (7, 3, 6),
    ),
    "masked scatter": (
        lambda x, m, s, i: (x.masked_scatter(m, s), s.take(i)),
        X,
        mask(5, 4, 1),
        (20, 6),
        ints(9, 3, 4),
    ),
    "spectrogram": (lambda x: torch.stft(x, 4, 2, window=torch.ones(4), return_complex=True), (5, 12)),
    "of everything": (
        lambda a: ((a > 1).any(), (a > -1).all(), a.detach().max(), a.detach().min(), a.prod(), a.norm()),
        X,
    ),
    "random slopes": (lambda a: (F.rrelu(a), F.rrelu(a, 0.2, 0.2, True)), X),
    "masked write": (lambda x, m: x.index_put((m,), x[0, 0, 0]), X, mask(5, 4)),
    "search": (
        lambda a, b: (torch.searchsorted(a.sort()[0], b), torch.bucketize(b, a[0, 0].sort()[0]), torch.isin(a, b)),
        fixed(*X),
        fixed(5, 4, 3),
    ),
    "grid sample": (
        lambda x, t: F.grid_sample(x, F.affine_grid(t, (2, 2, 3, 4), False), align_corners=False),
        IMAGES,
        (2, 2, 3),
    ),
    "grid sample 3d": (lambda x, grid: F.grid_sample(x, grid, align_corners=True), VOLUMES, (2, 2, 3, 2, 3)),
    "bags": (*bagged(mode="sum", padding_idx=3), (11,)),
    "mean bags": bagged(mode="mean", padding_idx=3, include_last_offset=False, sparse=True),
    "max bags": bagged(mode="max"),
    "counted bags": bagged(scale_grad_by_freq=True),
    "even bags": (lambda w, i: F.embedding_bag(i, w), (2, 2), ints(2, 2, 3)),
    "sparse embedding": (lambda w, i: F.embedding(i, w, padding_idx=3, sparse=True), (7, 4), ints(7, 5, 6)),
    # complex numbers and Fourier transforms
    "complex": (lambda a, b: (torch.polar(a.abs(), b) * torch.complex(a, b).conj()).conj().imag, X, X),
    "complex writes": (lambda a, b: written_parts(torch.complex(a, b)), X, X),
    "pairs": (lambda a: torch.view_as_real(torch.view_as_complex(a) ** 2), (5, 4, 2)),
    "fourier": (lambda a: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(a), dim=1)), X),
    "frames": (lambda a: aten.unfold_backward(a.unfold(1, 2, 1) * 2, X, 1, 2, 1), X),
    # linear algebra
    "determinants": (lambda a: (a.det(), *a.slogdet(), a.inverse(), a.matrix_exp(), a.pinverse()), SQUARES),
    "spectra": (
        lambda a: (torch.linalg.svdvals(a), torch.linalg.eigvalsh(positive(a)), torch.linalg.eig(a.detach())[0]),
        SQUARES,
    ),
    "factors": (
        lambda a: (*torch.linalg.qr(a), torch.linalg.cholesky(positive(a)), old_cholesky(positive(a))),
        SQUARES,
    ),
    "solve": (lambda a, b, c: (torch.linalg.solve(a, b), torch.linalg.solve(a, c)), SQUARES, (4, 2, 3, 2), (4, 2, 3)),
    "triangular": (
        lambda a, b: (
            torch.linalg.solve_triangular(a, b, upper=True),
            b.cholesky_solve(a),
            a.cholesky_inverse(),
            b.triangular_solve(a)[0],
        ),
        lambda: (torch.rand(SQUARES, dtype=torch.float64) + 1).requires_grad_(),
        (2, 3, 2),
    ),
    "lu": (factored, SQUARES, (4, 2, 3, 2)),
    "reflectors": (without_gradients, fixed(*SQUARES), fixed(4, 2, 3, 2)),
    "vectors": (
        lambda a, b: (torch.addmv(a[:, 0], a, b), torch.addr(a, a[:, 0], b), b.dot(b), b.vdot(b)),
        (5, 4),
        (4,),
    ),
    "cross": (torch.linalg.cross, (5, 4, 3), (5, 1, 3)),
    "distances": (lambda a, b: (torch.cdist(a, b, 1), aten._euclidean_dist(a, b)), X, (3, 6)),
    "bilinear": (F.bilinear, (5, 4), (5, 3), (2, 4, 3)),
    "diagonals": (
        lambda a: (a.diagonal(1, 1, 2), a.diag_embed(), a.diagonal_scatter(a[..., 0], 0, 1, 2), a.rot90(1, (1, 2))),
        X,
    ),
    # more reductions and elementwise operators
    "ranks": (lambda a: (*a.median(1), *a.nanmedian(2), *a.mode(), *a.kthvalue(2, 1), *a.cummax(1), *a.cummin(2)), X),
    "moments": (
        lambda a: (
            *torch.var_mean(a, 1),
            *torch.std_mean(a, 2),
            a.nansum(1),
            a.logcumsumexp(1),
            aten._safe_softmax(a, 1),
        ),
        X,
    ),
    "norms": (lambda a: (aten.norm(a, 3, [1]), aten.norm(a, 2, [2], False, dtype=a.dtype)), X),
    "counts": (
        lambda a: (
            *a.aminmax(dim=1),
            a.count_nonzero(1),
            a.count_nonzero((0, 2)),
            (a > 0).any((1, 2)),
            (a > 0).all((0, 1)),
            torch.hash_tensor(a.long(), 1).long(),
        ),
        fixed(*X),
    ),
    "segments": (
        lambda a, n: torch.segment_reduce(a, "sum", lengths=n, axis=1, unsafe=True),
        X,
        lambda: torch.tensor([[1, 3]] * 5),
    ),
    "pairs of results": (
        lambda a: (*a.frexp(), F.logsigmoid(a), *torch.native_dropout(a, 1.0, True), torch.fill(a.detach(), 2)),
        X,
    ),
    "copies": (
        lambda a: (torch.permute_copy(a, (2, 0, 1)), *torch.unbind_copy(a), aten.copy(a.detach(), a.detach()[0])),
        X,
    ),
    "certain draws": (
        lambda a: (
            torch.normal(a, 0.0),
            torch.normal(1.0, a * 0),
            torch.normal(a, a * 0),
            torch.poisson(a * 0),
            torch.binomial(a * 0 + 3, a * 0 + 1),
            torch.multinomial((a[:, 0] == a[:, 0].amax(1, True)).double(), 1),
            *aten.rrelu_with_noise_functional(a, a, 0.2, 0.2, True),
        ),
        fixed(*X),
    ),
    # windows, with sizes that leave some ranks little or nothing
    "wide conv": (lambda x, w: F.conv1d(x, w, None, 1, 3, 2), (2, 2, 7), (2, 2, 4)),
    "strided conv": (lambda x, w: (F.conv1d(x, w, None, 4), F.conv1d(x, w, None, 3, 4)), (2, 2, 11), (2, 2, 2)),
    "conv 3d": (lambda x, w, b: F.conv3d(x, w, b, (2, 1, 1), (1, 1, 0)), VOLUMES, (2, 2, 3, 3, 2), (2,)),
    "upsampling conv": (
        lambda x, w, b: (
            F.conv_transpose2d(x, w, b, (2, 3), (1, 0), (1, 2), 2),
            F.conv_transpose2d(x, w, b, 4, 1, 0, 2, (1, 3)),
        ),
        (2, 2, 4, 3),
        (2, 2, 3, 2),
        (4,),
    ),
    "padded pools": (
        lambda x: (
            *F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x, 2, 3, 1, 2, True),
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool2d(x, 4, 1, 2),
        ),
        IMAGES,
    ),
    "padded pools 3d": (
        lambda x: (F.avg_pool3d(x, 3, 2, 1, True), *F.max_pool3d(x, 3, 1, 1, return_indices=True)),
        VOLUMES,
    ),
    "doubling": (
        lambda x: [
            F.interpolate(x, scale_factor=2, mode=m) for m in ("nearest", "nearest-exact", "bilinear", "bicubic")
        ],
        (1, 2, 4, 5),
    ),
    "doubling 1d": (
        lambda x: [F.interpolate(x, scale_factor=4, mode=m) for m in ("nearest-exact", "linear")],
        (2, 2, 2),
    ),
    "doubling 3d": (
        lambda x: [F.interpolate(x, (4, 6, 5), mode=m) for m in ("nearest-exact", "trilinear")],
        (1, 2, 2, 3, 2),
    ),
    "antialiased": (lambda x: [F.interpolate(x, 3, mode=m, antialias=True) for m in ("bilinear", "bicubic")], IMAGES),
    "pad 3d": (
        lambda x: (*(F.pad(x, (1,) * 6, m) for m in ("reflect", "replicate")), F.adaptive_max_pool3d(x, 3)),
        VOLUMES,
    ),
    "unpool": (unpooled(F.max_pool2d, F.max_unpool2d), IMAGES),
    "unpool 3d": (unpooled(F.max_pool3d, F.max_unpool3d), VOLUMES),
    "fractional": (lambda x, r: F.fractional_max_pool2d(x, 2, 3, _random_samples=r), IMAGES, fixed(2, 2, 2, low=0)),
    "fractional 3d": (lambda x, r: F.fractional_max_pool3d(x, 2, 2, _random_samples=r), VOLUMES, fixed(2, 2, 3, low=0)),
    "patches": (lambda x: F.channel_shuffle(F.fold(F.unfold(x, 2), (7, 8), 2), 2), IMAGES),
    "training batch norm": (
        lambda x, w, b: (F.batch_norm(x, None, None, w, b, True), F.instance_norm(x)),
        (2, 4, 5),
        (4,),
        (4,),
    ),
    # sequences and margins
    "ctc": (
        lambda x, t, n, m: F.ctc_loss(x.log_softmax(2), t, n, m),
        (6, 4, 5),
        numbers([1, 2], [3, 3], [4, 1], [2, 1]),
        numbers(6, 5, 6, 3),
        numbers(2, 2, 1, 2),
    ),
    "joined ctc": (
        lambda x, t: F.ctc_loss(x.log_softmax(2), t, (6, 5, 6, 3), (2, 0, 1, 2), reduction="sum"),
        (6, 4, 5),
        numbers(1, 2, 3, 4, 1),
    ),
    "packed steps": (packed_steps, (5, 4, 2), numbers(2, 4, 1, 3, 4), (1, 5, 3), (12, 2), (12, 3)),
    "gaussian": (lambda x, t, v: F.gaussian_nll_loss(x, t, v.square(), True, 0.1), X, X, X),
    "margins": (
        lambda x, t, m: (F.multi_margin_loss(x, t), F.multilabel_margin_loss(x, m)),
        (5, 4),
        ints(4, 5),
        ints(4, 5, 4),
    ),
    # gradients inside forward
    "activations' gradients": (
        gradient_of(
            lambda a: sum(
                f(a) for f in (F.leaky_relu, F.elu, F.softplus, F.hardtanh, F.hardswish, F.gelu, F.logsigmoid)
            )
        ),
        X,
    ),
    "bare gradients": (
        lambda a: (aten.hardsigmoid_backward(a, a), aten.native_dropout_backward(a, a > 0, 2.0), torch._neg_view(a)),
        fixed(*X),
    ),
    "softmax's gradient": (gradient_of(lambda a: a.softmax(1) + a.log_softmax(2)), X),
    "slices' gradients": (
        gradient_of(lambda a, t: F.cross_entropy(a[:, 0, 1:], t) + F.mse_loss(a[0], a[1])),
        X,
        ints(5, 5),
    ),
    "norms' gradients": (gradient_of(lambda x, w: F.layer_norm(F.group_norm(x, 2, w, w), (4,), w, w)), (3, 4, 4), (4,)),
    "batch norm's gradient": (gradient_of(lambda x, w: F.batch_norm(x, None, None, w, w, True)), X, (4,)),
    "convolution's gradients": (gradient_of(lambda x, w: F.conv2d(x, w, stride=2)), IMAGES, (3, 2, 2, 3)),
    "convolution's input gradient": (
        gradient_of(lambda x, w: F.conv2d(x, w, stride=2, padding=1)),
        IMAGES,
        fixed(3, 2, 2, 3),
    ),
    "pools' gradients": (
        gradient_of(lambda x: F.adaptive_avg_pool2d(F.avg_pool2d(F.max_pool2d(x, 2), 2, 1), 2)),
        IMAGES,
    ),
    "3d pools' gradients": (
        gradient_of(lambda x: F.adaptive_avg_pool3d(F.avg_pool3d(F.max_pool3d(x, 2, 1), 2, 1), 2)),
        VOLUMES,
    ),
    "embedding's gradient": (gradient_of(lambda w, i: F.embedding(i, w)), (7, 4), ints(7, 5, 6)),
    "attention's kernel": (
        lambda q, k: aten._scaled_dot_product_flash_attention_for_cpu(q, k, k)[0],
        (3, 2, 5, 4),
        (3, 2, 6, 4),
    ),
}


def arguments(specs):
    return [spec() if callable(spec) else torch.randn(spec, dtype=torch.float64, requires_grad=True) for spec in specs]
