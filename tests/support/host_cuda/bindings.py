"""The bindings that `torch.cuda` finds in a CUDA build. Its own Python code, such as lazy seeding, runs on top."""

import os
import types

import torch

from host_cuda.native import GENERATORS, library

CUDA = int(torch._C._autograd.DeviceType.CUDA)
_card = types.SimpleNamespace(total_memory=80 << 30, multi_processor_count=132, is_integrated=0)
vars(_card).update(memory_clock_rate=2_619_000, memory_bus_width=5120)


def pretend_card(name, major, minor):
    """The compute capability decides which kernels there are."""
    vars(_card).update(name=name, major=major, minor=minor)
    library.set_compute_capability(10 * major + minor)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **known):
        device = torch.device("cuda", torch.cuda._get_device_index(device, optional=True))
        return super().__new__(cls, **known) if known else super().__new__(cls, device=device)

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, **others):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _init():
    torch.cuda.default_generators = GENERATORS


def _device_count():
    """Set CUDA_VISIBLE_DEVICES=0 for ranks that share a card."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else len(GENERATORS)


def _exchange_device(index):
    if index < 0:
        return -1
    torch.cuda._lazy_init()
    before = library.get_device()
    library.set_device(index)
    return before


def _set_device(index):
    _exchange_device(index)


def _memory_stats(device):
    return torch._C._accelerator_getDeviceStats(device)


def _free_and_total_memory(device):
    return _card.total_memory - torch.cuda.memory_allocated(), _card.total_memory


def _new_storage(cls, *size, device=None, **options):
    if device is not None and torch.device(device).type == "cuda":
        with torch._C._DisableTorchDispatch():
            return torch.empty(size or 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *size, **options, **({} if device is None else {"device": device}))


def _takes(is_flash, call):
    tensors = [x if x is None else x._cdata for x in (call.query, call.key, call.value, call.attn_mask)]
    return library.attention_kernel_takes(is_flash, *tensors, call.dropout, call.is_causal, call.enable_gqa)


def _compile_without_inductor(backend, graph, inputs, **options):
    """Inductor needs Triton for CUDA tensors. Dynamo and AOTAutograd still run, with Inductor's kind of partition."""
    from torch._dynamo.backends.debugging import aot_eager_decomp_partition

    return aot_eager_decomp_partition(graph, inputs)


_C_FUNCTIONS = {
    "_cuda_init": _init,
    "_cuda_getDeviceCount": _device_count,
    "_cuda_getDevice": lambda: library.get_device(),
    "_cuda_setDevice": _set_device,
    "_cuda_getCurrentStream": lambda device: (torch.accelerator.current_stream(device).stream_id, device, CUDA),
    "_cuda_getCurrentRawStream": lambda device: torch.accelerator.current_stream(device).stream_id,
    "_cuda_getDefaultStream": lambda device: (0, device, CUDA),
    "_cuda_setStream": lambda stream_id, device_index, device_type: library.set_stream(device_index, stream_id),
    "_cuda_synchronize": lambda: torch.accelerator.synchronize(),
    "_cuda_set_sync_debug_mode": lambda mode: library.set_sync_debug_mode(mode),
    "_cuda_get_sync_debug_mode": lambda: library.get_sync_debug_mode(),
    "_cuda_memoryStats": _memory_stats,
    "_cuda_resetPeakMemoryStats": lambda device: torch.accelerator.reset_peak_memory_stats(device),
    "_cuda_emptyCache": lambda: None,
    "_cuda_clearCublasWorkspaces": lambda: None,
    "_cuda_getArchFlags": lambda: None,
    "_is_flash_attention_available": lambda: True,
    "_can_use_flash_attention": lambda call, debug: _takes(True, call),
    "_can_use_mem_efficient_attention": lambda call, debug: _takes(False, call),
    "_nccl_version": lambda: 2 << 32 | 28 << 16 | 9,
    "_nccl_version_suffix": lambda: b"",
}
_MODULE_NAMES = {
    "Stream": Stream,
    "Event": Event,
    "_cudart": types.SimpleNamespace(cudaMemGetInfo=_free_and_total_memory),
    "_device_count_nvml": lambda: -1,
    "_check_capability": lambda: None,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": lambda index: _exchange_device(index),
    "_get_device_properties": lambda index: types.SimpleNamespace(**vars(_card), uuid=f"card {index}"),
}


def install():
    pretend_card("NVIDIA H100 80GB HBM3", 9, 0)
    vars(torch._C).update(_C_FUNCTIONS)
    vars(torch.cuda).update(_MODULE_NAMES)
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.UntypedStorage.__new__ = _new_storage
    torch._TorchCompileInductorWrapper.__call__ = _compile_without_inductor
