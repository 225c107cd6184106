"""accelerate's Accelerator, with autopar in place of DDP."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import accelerate
import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import DistributedType, recursively_apply
from torch.utils.data import DataLoader

from autopar.api import autoparallelize, no_sync, require_engine
from autopar.engine.engine import engine_of
from autopar.errors import OptionError
from autopar.integrations.whole_batches import for_all_ranks, has_begun, share_random_state, unchanged, warn_of_untested
from autopar.runtime.call.outputs import LazyTensor
from autopar.runtime.comm.world import Peers
from autopar.state.checkpoints import load
from autopar.state.export import export, full_state_dict
from autopar.state.hooks import peers_of
from autopar.state.optimizers import shard_on_loading
from autopar.state.whole import whole_on_first
from autopar.util.documents import PathLike
from autopar.util.scopes import temporarily

T = TypeVar("T")

_RIVALS = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM)


class Accelerator(accelerate.Accelerator):
    """Trains as the stock one does in one process, with the loaders' batch size times the ranks.

    Every rank loads that whole batch, so gathering changes nothing. With `autopar_options={"batch": "local"}` each rank
    loads its own rows instead, and all is as under DDP.
    """

    _has_whole_batches = False

    def __init__(
        self, *args: Any, mesh: Any = None, autopar_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        warn_of_untested("accelerate")
        super().__init__(*args, **kwargs)
        if self.distributed_type in _RIVALS or self.parallelism_config is not None:
            raise OptionError(
                "autopar takes the place of DeepSpeed, FSDP and parallelism_config. Start it with torchrun."
            )
        self._mesh, self._options = mesh, dict(autopar_options or {})
        self._has_whole_batches = self._options.get("batch", "global") == "global"

    @property
    def num_processes(self) -> int:
        """The ranks while the script sets up, and 1 once it holds whole batches, as for scaling a sum over tokens."""
        is_loading = self._has_whole_batches and self.gradient_state.in_dataloader
        holds_all = is_loading or (self._has_whole_batches and has_begun(self._models, self._dataloaders))
        return 1 if holds_all else self.state.num_processes

    @property
    def _peers(self) -> Peers:
        return peers_of(self._models[0]) if self._models else Peers()

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> torch.nn.Module:
        if any(model is known for known in self._models):
            return model
        engine = engine_of(model) or require_engine(autoparallelize(model, self._mesh, **self._options))
        if engine.world.size != self.state.num_processes:
            raise OptionError(
                f"The model is on {engine.world.size} ranks, but accelerate runs on {self.state.num_processes}."
            )
        if not self._models:
            self._has_whole_batches = engine.setup.options.batch == "global"
            if self._has_whole_batches:
                share_random_state(engine.world)
        self._models.append(model)
        add_mixed_precision(self, model)
        return model

    def prepare_data_loader(
        self, data_loader: DataLoader[object], device_placement: bool | None = None, *args: object, **kwargs: object
    ) -> Any:
        if not self._has_whole_batches or getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, device_placement, *args, **kwargs)
        loader = for_all_ranks(data_loader, 1 if self.split_batches else self.state.num_processes)
        on_device = self.device_placement if device_placement is None else device_placement
        self._dataloaders.append(prepared := prepare_whole_batches(self, loader, on_device))
        return prepared

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        if not getattr(optimizer, "_is_accelerate_prepared", False):
            shard_on_loading(optimizer)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def no_sync(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        return no_sync(model) if engine_of(model) else contextlib.nullcontext()

    def gather(self, tensor: T) -> T:
        return recursively_apply(torch.atleast_1d, tensor) if self._has_whole_batches else super().gather(tensor)

    def gather_for_metrics(self, input_data: T, use_gather_object: bool = False) -> T:
        with gathering_no_objects() if self._has_whole_batches else contextlib.nullcontext():
            return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: T, reduction: str = "sum", scale: float = 1.0) -> T:
        if self._has_whole_batches:
            return recursively_apply(torch.clone, tensor)  # one process ignores `scale` too
        return super().reduce(tensor, reduction, scale)

    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> Any:
        """Call it on every rank. The first gets the whole weights, and the others an empty dict."""
        return full_state_dict(model) if engine_of(model) else super().get_state_dict(model, unwrap)

    def save_model(self, model: torch.nn.Module, save_directory: PathLike, *args: object, **kwargs: object) -> None:
        """Call it on every rank."""
        export(save_directory, model)

    def save_state(self, output_dir: str | None = None, *args: object, **kwargs: object) -> Any:
        """Call it on every rank. The files are the stock ones, so they load on any number of ranks."""
        self._peers.exchange_status("calling save_state")
        with temporarily(self, "_optimizers", [_WholeState(each, self._peers) for each in self._optimizers]):
            result = super().save_state(output_dir, *args, **kwargs)
        self.wait_for_everyone()
        return result

    def load_state(self, input_dir: str | None = None, *args: object, **kwargs: Any) -> None:
        def load_models(models: list[Any], folder: str) -> None:
            """It comes after the script's own hooks, which remove the models that they load."""
            for number, model in enumerate(models):
                ending = f"_{number}" if number else ""
                files = Path(folder, f"model{ending}.safetensors"), Path(folder, f"pytorch_model{ending}.bin")
                load(next(filter(os.path.exists, files), files[0]), model, strict=kwargs.get("strict", True))
            models.clear()

        with self.register_load_state_pre_hook(load_models):
            super().load_state(input_dir, *args, **{"map_location": "cpu"} | kwargs)
        if self._has_whole_batches:  # there may be more ranks than have saved their generators and their step
            share_random_state(self._peers)
            self.step = self._peers.on_first(lambda: self.step)


class _WholeState:
    """Shows an optimizer's state as plain tensors, on the first rank."""

    def __init__(self, optimizer: torch.optim.Optimizer, peers: Peers) -> None:
        self.state_dict = lambda: whole_on_first(optimizer.state_dict(), peers)


def gathering_no_objects() -> contextlib.AbstractContextManager[None]:
    """For `gather_for_metrics`, which still has to cut the last batch's results to its number of rows."""
    return temporarily(accelerate.accelerator, "gather_object", unchanged)


def prepare_whole_batches(accelerator: accelerate.Accelerator, loader: DataLoader[object], on_device: bool) -> Any:
    """As accelerate prepares a loader in one process."""
    settings = accelerator.dataloader_config
    return prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=on_device,
        dispatch_batches=False,
        use_seedable_sampler=settings.use_seedable_sampler,
        data_seed=settings.data_seed,
        non_blocking=settings.non_blocking,
        use_stateful_dataloader=settings.use_stateful_dataloader,
    )


def add_mixed_precision(accelerator: accelerate.Accelerator, model: Any) -> None:
    """Run `forward` under autocast, and give its outputs in fp32, as accelerate does."""
    if accelerator.native_amp and "_original_forward" not in vars(model):
        model._original_forward = forward = model.forward
        device, dtype = (
            accelerator.device.type,
            torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float16,
        )

        @functools.wraps(forward)
        def mixed(*args: object, **kwargs: object) -> Any:
            with torch.autocast(device, dtype):
                return recursively_apply(torch.Tensor.float, forward(*args, **kwargs), test_type=_needs_upcast)

        model.forward = mixed


def _needs_upcast(value: Any) -> bool:
    """Lazy logits stay in 16 bits, or each step would all-gather them."""
    eager = torch.is_tensor(value) and not isinstance(value, LazyTensor)
    return eager and value.dtype in (torch.float16, torch.bfloat16)
