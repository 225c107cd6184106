"""Runs checks on local ranks, and compares a parallel model with the unwrapped one."""

import copy
import math
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from nccl_model import host_cuda, under_nccl_model
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import autopar
from autopar.capture.program import find_loss

aten = torch.ops.aten
TOLERANCE = 2e-4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def slow(*values, **options):
    """A case for `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.sweep, **options)


def on_cuda(*values, is_slow=False):
    """A case for `make test-stand-in`, or if slow for `make test-stand-in-sweeps`."""
    return pytest.param(*values, marks=[pytest.mark.cuda, *[pytest.mark.sweep] * is_slow])


needs_torchscript = pytest.mark.skipif(
    torch.__version__ < "2.13" or not hasattr(torch.jit, "script"),
    reason="scripted children are refused before torch 2.13, and the newest has no TorchScript",
)


def on_ranks(count, fn, *args, timeout=120):
    """Under `pytest --nccl-model`, and on the stand-in for CUDA, the ranks are also held to NCCL's rules."""
    if os.environ.get("AUTOPAR_TEST_NCCL_MODEL") or host_cuda:
        return under_nccl_model(count, fn, *args, timeout=timeout)
    return autopar.launch(fn, count, *args, timeout=timeout)


def on_nccl(fn, *args):
    """Call it on ranks that share a card. NCCL accepts them as separate hosts, and links them over loopback."""
    if torch.cuda.is_available() and dist.get_backend() == "gloo":
        rank, size, store = dist.get_rank(), dist.get_world_size(), dist.distributed_c10d._get_default_store()
        dist.barrier()
        dist.destroy_process_group()
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
        dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.PrefixStore("nccl", store), rank=rank, world_size=size)
    return fn(*args)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(actual, expected, name="", floor=0.0, tolerance=TOLERANCE):
    """The largest error, relative to the tensor's largest entry or to `floor`."""
    actual, expected = whole(actual).detach().cpu(), expected.detach().cpu()
    assert (actual.shape, actual.dtype, actual.layout) == (expected.shape, expected.dtype, expected.layout), name
    actual, expected = (
        torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.to_dense() for x in (actual, expected)
    )
    infinite = expected.isinf()
    assert torch.equal(actual[infinite], expected[infinite]), name
    actual, expected = actual[~infinite], expected[~infinite]
    if expected.numel():
        error, scale = (actual.double() - expected.double()).abs().max(), max(expected.double().abs().max(), floor)
        assert error <= tolerance * scale, f"{name}: off by {error:.3g} at a scale of {scale:.3g}"


def assert_same_gradients(model, reference, tolerance=TOLERANCE, floor=None):
    # Some gradients, such as a key bias's, are zero but for rounding.
    floor = floor or 1e-3 * max(
        (p.grad.to_dense().abs().max() for p in reference.parameters() if p.grad is not None and p.numel()), default=0
    )
    for (name, actual), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            assert_close(actual.grad, expected.grad, f"the gradient of {name}", floor, tolerance)


def assert_same_state(model, reference, tolerance=TOLERANCE):
    actual, expected = model.state_dict(), reference.state_dict()
    assert list(actual) == list(expected)
    for name in expected:
        assert_close(actual[name], expected[name], name, 1e-3, tolerance)


class Meter(TorchDispatchMode):
    """Counts matmul FLOPs and bytes sent from outside autopar, at torch's dispatcher."""

    def __init__(self):
        super().__init__()
        self.flops = self.sent = 0
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name.startswith("_scaled_dot_product") and "math" not in name:
            query, key = args[1:3] if "backward" in name else args[:2]
            self.flops += (10 if "backward" in name else 4) * query.numel() * key.shape[-2]
        elif name.startswith("_flash_attention"):  # torch's own count would read the sequences' edges
            query, key = args[1:3] if "backward" in name else args[:2]
            longest = key.shape[1] if key.ndim == 4 else args[9 if "backward" in name else 6]
            self.flops += (10 if "backward" in name else 4) * query.numel() * longest
        elif op.overloadpacket in flop_registry:
            self.flops += flop_registry[op.overloadpacket](*args, **(kwargs or {}), out_val=result)
        elif name == "_grouped_mm":
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        elif name.startswith("mkldnn_rnn_layer"):
            self.flops += (
                (4 if "backward" in name else 2) * math.prod(args[0].shape[:2]) * (args[1].numel() + args[2].numel())
            )
        elif op.namespace == "c10d":
            self.calls.append(name)
            self.sent += self._sent(name, args)
        return result

    @staticmethod
    def _sent(name, args):
        group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
        size = group.size()
        if name == "send":
            return args[0][0].nbytes
        if name == "allreduce_":
            return 2 * (size - 1) / size * args[0][0].nbytes
        if name == "reduce_":
            return args[0][0].nbytes * (group.rank() != args[3])
        if name == "_allgather_base_":
            return args[1].nbytes * (size - 1)
        if name == "_reduce_scatter_base_":
            return args[0].nbytes * (size - 1)
        if name == "alltoall_base_":
            return args[1].nbytes - args[4][group.rank()] * args[1].itemsize
        if name == "broadcast_":
            return args[0][0].nbytes * (size - 1) * (group.rank() == args[2])
        assert name == "recv_", name
        return 0


class Memory(TorchDispatchMode):
    """Follows the tensors that are made inside it, and notes their shapes."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak, self.shapes = set(), 0, 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(cls, DTensor) for cls in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if type(x) is torch.Tensor}
        for x in tree_leaves(result):
            if (
                type(x) is torch.Tensor
                and not x.is_meta
                and id(storage := x.untyped_storage()) not in self.live | given
            ):
                self.live.add(id(storage))
                self.shapes.add(tuple(x.shape))
                self.now += storage.nbytes()
                self.peak = max(self.peak, self.now)
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return result

    def _free(self, key, size):
        self.live.remove(key)
        self.now -= size


def call(model, batch):
    return model(**batch) if isinstance(batch, dict) else model(*batch)


def loss_of(output):
    loss = find_loss(output)
    if loss is not None:
        return loss
    return (output * torch.linspace(-1, 2, output.numel(), device=output.device).view(output.shape)).mean()


def pair(build, mesh=None, **options):
    """A parallel model and its unwrapped twin. Each rank starts from other weights, so the first rank's must win."""
    torch.manual_seed(0)
    reference = build()
    torch.manual_seed(dist.get_rank())
    model = build() if dist.get_rank() else copy.deepcopy(reference)
    return autopar.autoparallelize(model, mesh, **options), reference


def adamw(model, **options):
    # A large eps keeps Adam from blowing up gradients that are zero but for rounding.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, **options)


def train_both(model, reference, make_batch, steps=3, optimizer=adamw):
    """Checks loss, gradients and state. Returns the last step's share of the FLOPs, and the bytes that it sent."""
    optimizers = optimizer(model), optimizer(reference)
    for step in range(steps):
        meters, losses = (Meter(), Meter()), []
        for each, stepper, meter in zip((model, reference), optimizers, meters, strict=True):
            stepper.zero_grad()
            with meter if step == steps - 1 else torch.enable_grad():
                losses.append(loss_of(call(each, make_batch(step))))
                losses[-1].backward()
        assert_close(*losses, f"the loss of step {step}")
        assert_same_gradients(model, reference)
        for stepper in optimizers:
            stepper.step()
    assert_same_state(model, reference)
    return meters[0].flops / max(meters[1].flops, 1), meters[0].sent


def parity(build, make_batch, mesh, share=None, deadline=120, **options):
    """Three steps match one device, and the busiest rank does at most `share` times an even part of the FLOPs."""

    def check():
        model, reference = pair(build, mesh, **options)
        return train_both(model, reference, make_batch)

    ranks = math.prod(mesh)
    results = on_ranks(ranks, check, timeout=deadline)
    busiest = ranks * max(flops for flops, _ in results)
    if share is not None:
        assert 0 < busiest <= share, f"the busiest rank does {busiest:.2f} times an even share"
    return max(sent for _, sent in results)
