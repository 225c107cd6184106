"""accelerate's Accelerator, with autopar in place of DDP."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import DistributedType, get_mixed_precision_context_manager, recursively_apply

from autopar.api import no_sync
from autopar.engine.engine import engine_of
from autopar.errors import OptionError
from autopar.integrations.ddp import checked_options, in_place_of_ddp, options_from_ddp, warn_of_untested
from autopar.runtime.call.outputs import LazyTensor
from autopar.runtime.comm.world import Peers
from autopar.state.checkpoints import load
from autopar.state.export import export, full_state_dict
from autopar.state.hooks import peers_of
from autopar.state.optimizers import shard_on_loading
from autopar.state.pretrained import showing_whole_weights
from autopar.state.whole import is_sharded, whole_on_first
from autopar.util.documents import PathLike
from autopar.util.scopes import temporarily

_RIVALS = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM)


class Accelerator(accelerate.Accelerator):
    """Trains as the stock one does under DDP. It takes `mesh` and `autopar_options` as well."""

    _is_saving = False

    def __init__(
        self, *args: Any, mesh: Any = None, autopar_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        warn_of_untested("accelerate")
        options = checked_options(autopar_options)
        super().__init__(*args, **kwargs)
        self._mesh, self._options = mesh, options_of(self) | options

    @property
    def _peers(self) -> Peers:
        return peers_of(self._models[0]) if self._models else Peers()

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> torch.nn.Module:
        if not any(model is known for known in self._models):
            in_place_of_ddp(model, self._mesh, self._options)
            self._models.append(model)
            add_mixed_precision(self, model)
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        if not getattr(optimizer, "_is_accelerate_prepared", False):
            shard_on_loading(optimizer)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def no_sync(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        return no_sync(model) if engine_of(model) else contextlib.nullcontext()

    def join_uneven_inputs(self, joinables: object, even_batches: bool | None = None) -> Any:
        if self.multi_device and not (self.even_batches if even_batches is None else even_batches):
            raise OptionError("Every rank has to take each step of a parallel model. Keep even_batches=True.")
        return super().join_uneven_inputs([] if self.multi_device else joinables, even_batches)

    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> Any:
        """Sharded weights need every rank. The first then gets them whole, and the others an empty dict."""
        if engine_of(model) is None:
            return super().get_state_dict(model, unwrap)
        if not is_sharded(entries := model.state_dict()):
            return whole_on_first(entries, peers_of(model))
        return {} if self._is_saving else full_state_dict(model)

    def save_model(self, model: torch.nn.Module, save_directory: PathLike, *args: Any, **kwargs: Any) -> None:
        if is_sharded([*model.parameters()]):
            export(save_directory, model)
        else:
            super().save_model(model, save_directory, *args, **kwargs)

    def save_state(self, output_dir: str | None = None, *args: object, **kwargs: object) -> Any:
        """The files are the stock ones, so they load on any number of ranks. Sharded state needs every rank."""
        needs_all = is_sharded([[*x.parameters()] for x in self._models] + [x.state_dict() for x in self._optimizers])
        if needs_all:
            self._peers.exchange_status("calling save_state")
        with contextlib.ExitStack() as stack:
            whole = [_WholeState(each, self._peers) for each in self._optimizers]
            stack.enter_context(temporarily(self, "_optimizers", whole))
            stack.enter_context(temporarily(self, "_is_saving", True))
            for model in self._models if needs_all else ():  # the script's hooks may save them on the first rank
                stack.enter_context(showing_whole_weights(model, [*model.parameters()], on_first=True))
            result = super().save_state(output_dir, *args, **kwargs)
        if needs_all:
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
        if self.num_processes > 1:  # there may be more ranks than have saved their step
            self.step = self._peers.on_first(lambda: self.step)


class _WholeState:
    """Shows an optimizer's state as plain tensors, on the first rank."""

    def __init__(self, optimizer: torch.optim.Optimizer, peers: Peers) -> None:
        self.state_dict = lambda: whole_on_first(optimizer.state_dict(), peers)


def options_of(accelerator: accelerate.Accelerator) -> dict[str, object]:
    """Those of `autoparallelize` that its settings ask for."""
    if accelerator.distributed_type in _RIVALS or accelerator.parallelism_config is not None:
        raise OptionError("autopar takes the place of DeepSpeed, FSDP and parallelism_config. Start it with torchrun.")
    if accelerator.mixed_precision == "fp8":
        raise OptionError('autopar cannot honour mixed_precision="fp8". Use "bf16".')
    ddp = accelerator.ddp_handler.to_kwargs() if accelerator.ddp_handler else {}
    compiles = accelerator.state.dynamo_plugin.backend != accelerate.utils.DynamoBackend.NO
    hook = getattr(accelerator.ddp_handler, "comm_hook", None)
    ddp |= {} if hook in (None, accelerate.utils.DDPCommunicationHookType.NO) else {"comm_hook": hook}
    return options_from_ddp(ddp) | ({"compile": True} if compiles else {})


def add_mixed_precision(accelerator: accelerate.Accelerator, model: Any) -> None:
    """Run `forward` under autocast, and give its outputs in fp32, as accelerate does."""
    if accelerator.native_amp and "_original_forward" not in vars(model):
        model._original_forward = forward = model.forward
        with get_mixed_precision_context_manager(True, accelerator.autocast_handler):
            device = accelerator.device.type
            setting = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        @functools.wraps(forward)
        def mixed(*args: object, **kwargs: object) -> Any:
            with torch.autocast(*setting):
                return recursively_apply(_in_fp32, forward(*args, **kwargs), test_type=_has_16_bits)

        model.forward = mixed


def _has_16_bits(value: Any) -> bool:
    return torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16)


def _in_fp32(x: torch.Tensor) -> torch.Tensor:
    """Logits that nobody reads are still not computed."""
    return x.lazily_as(torch.float32) if isinstance(x, LazyTensor) else x.float()
