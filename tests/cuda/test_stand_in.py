"""The stand-in catches what a GPU would punish, and its own kernels compute what torch's do."""

import host_cuda
import pytest
import torch
import torch.distributed as dist
from harness import assert_close, on_ranks
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

pytestmark = pytest.mark.cuda


def ones(*shape, **options):
    return torch.ones(shape or 4, device="cuda", **options)


def test_it_catches_a_mixed_device():
    for other in (torch.ones(4), torch.ones(4, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            ones() + other
    assert (ones() + torch.tensor(1.0)).tolist() == [2] * 4


@pytest.mark.parametrize(
    "hidden",
    [
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x[[0, 2]],
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x * torch.tensor([2.0], device="cuda"),
        lambda x: torch.empty(4).copy_(x, non_blocking=True),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
    ],
)
def test_it_catches_a_hidden_sync(hidden):
    x = ones()
    with host_cuda.recording_waits() as waits:
        x * torch.ones(4).pin_memory().cuda(non_blocking=True)
        assert not waits
        hidden(x)
    assert waits and all(wait.is_sync and wait.caller.startswith("test_stand_in.py") for wait in waits)


def test_a_wait_for_earlier_work_is_no_sync():
    x, event = ones(), torch.cuda.current_stream().record_event()
    with host_cuda.recording_waits() as waits:
        x.add_(1)
        event.synchronize()
    assert [wait.is_sync for wait in waits] == [False]


def test_it_catches_a_missing_wait_on_a_stream():
    side, x = torch.cuda.Stream(), ones()
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match=r"reads on stream \d+ what .* no event between"):
        x.sum()
    x = ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x[:2].sum()
    x[2:].zero_()
    with pytest.raises(RuntimeError, match="writes on the default stream what aten::sum reads"):
        x.zero_()
    torch.cuda.current_stream().wait_stream(side)
    assert not x.zero_().any()


@pytest.mark.parametrize("care", ["none", "record_stream", "wait_stream"])
def test_it_catches_a_tensor_that_is_freed_under_another_stream(care):
    side, x = torch.cuda.Stream(), ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    {"record_stream": x.record_stream, "wait_stream": torch.cuda.current_stream().wait_stream, "none": id}[care](side)
    del x
    if care == "none":
        with pytest.raises(RuntimeError, match="was freed while aten::sum uses it"):
            ones()
    assert ones().all()


def test_it_catches_the_host_at_pinned_memory_in_flight():
    arriving, leaving = ones().to("cpu", non_blocking=True), torch.ones(4).pin_memory()
    assert arriving.isnan().all()
    leaving.cuda(non_blocking=True)
    leaving.zero_()
    with pytest.raises(RuntimeError, match="an upload was still reading"):
        torch.cuda.synchronize()
    assert arriving.tolist() == [1] * 4


def test_a_collective_has_a_stream_of_its_own():
    def check():
        work = dist.all_reduce(x := ones(), async_op=True)
        with pytest.raises(RuntimeError, match="reads on the default stream what allreduce writes"):
            x.sum()
        with host_cuda.recording_waits() as waits:
            work.wait()
        return x.tolist(), waits

    assert on_ranks(2, check) == [([2] * 4, [])] * 2


def test_the_allocator_counts_bytes():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    kept = (ones(1000) + 1).sum()
    assert (torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before) == (512, 2 * 4096)
    assert kept == 2000


@pytest.mark.parametrize(
    ("dtype", "width", "key_heads", "masked", "backend"),
    [
        (torch.bfloat16, 256, 2, False, SDPBackend.FLASH_ATTENTION),
        (torch.float16, 264, 4, False, SDPBackend.EFFICIENT_ATTENTION),
        (torch.float32, 4, 4, True, SDPBackend.EFFICIENT_ATTENTION),
        (torch.bfloat16, 8, 2, True, SDPBackend.MATH),
    ],
)
def test_attention_takes_torchs_kernel_and_gives_its_values(dtype, width, key_heads, masked, backend):
    def check(expected_choice):
        tensors = [torch.randn(2, heads, 5, width).to(dtype) for heads in (4, key_heads, key_heads)]
        sides = []
        for device in ("cuda", "cpu"):
            leaves = [x.to(device, copy=True).requires_grad_() for x in tensors]
            arguments = *leaves, (torch.arange(5, device=device) < 4)[None] if masked else None, 0.0, not masked
            out = scaled_dot_product_attention(*arguments, enable_gqa=True)
            sides.append((out, *torch.autograd.grad(out.float().sin().sum(), leaves)))
            if device == "cuda":
                assert torch._fused_sdp_choice(*arguments, enable_gqa=True) == expected_choice
        for actual, expected in zip(*sides, strict=True):
            assert_close(actual, expected, tolerance=8 * torch.finfo(dtype).eps)

    on_ranks(1, check, backend.value)
