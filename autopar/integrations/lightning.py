"""Strategies for Lightning's Trainer and for Fabric.

Both train as the stock ones do in one process, with the loaders' batch size times the ranks: every rank loads that
whole batch, so reducing and gathering change nothing. With `batch="local"` each rank loads its own rows, and all is as
under DDP. Checkpoints are the stock files, and load on any number of ranks.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
import torchmetrics
from lightning.fabric import strategies as fabric
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.pytorch import strategies
from torch import Tensor, nn
from torch.utils.data import DataLoader

from autopar.api import autoparallelize, no_sync, require_engine
from autopar.engine.engine import engine_of
from autopar.integrations.whole_batches import for_all_ranks, has_begun, share_random_state, warn_of_untested
from autopar.planner.options import MeshLike
from autopar.runtime.comm.world import Peers
from autopar.state.hooks import peers_of
from autopar.state.optimizers import shard_on_loading
from autopar.state.whole import whole_on_first
from autopar.util.scopes import temporarily
from autopar.util.versions import require_attributes

_LAUNCH_OPTIONS = ("cluster_environment", "checkpoint_io", "process_group_backend", "start_method")


def _is_distributed() -> bool:
    """A metric has seen all rows already, and would count each once for every rank."""
    return False


class _ParallelStrategy:
    """What the two strategies share. It comes before Lightning's DDPStrategy, which starts the ranks."""

    root_device: torch.device

    def __init__(self, mesh: MeshLike = None, **options: Any) -> None:
        """`options` are those of `autoparallelize`, and the ones by which DDPStrategy starts its ranks."""
        warn_of_untested("lightning")
        super().__init__(**{name: options.pop(name) for name in _LAUNCH_OPTIONS if name in options})
        self._mesh, self._options, self._peers = mesh, options, Peers()
        self._has_whole_batches = options.get("batch", "global") == "global"
        self._modules: list[nn.Module] = []
        self._loaders: weakref.WeakSet[DataLoader[object]] = weakref.WeakSet()

    def _wrap(self, module: nn.Module) -> nn.Module:
        if engine_of(module) is None:
            autoparallelize(module, self._mesh, **{"device": self.root_device.type} | self._options)
        self._peers = peers_of(module)
        if self._has_whole_batches:
            share_random_state(self._peers)
            for metric in (each for each in module.modules() if isinstance(each, torchmetrics.Metric)):
                metric.distributed_available_fn = _is_distributed
        self._modules.append(module)
        return module

    @property
    def _holds_a_batch(self) -> bool:
        return has_begun(self._modules, self._loaders)

    @property
    def world_size(self) -> int:
        """1 where the script holds whole batches, as for scaling a sum over tokens."""
        return 1 if self._has_whole_batches and self._holds_a_batch else super().world_size  # type: ignore[misc]

    @property
    def distributed_sampler_kwargs(self) -> Any:
        return None if self._has_whole_batches else super().distributed_sampler_kwargs  # type: ignore[misc]

    def process_dataloader(self, dataloader: Any) -> Any:
        if self._has_whole_batches and isinstance(dataloader, DataLoader):
            self._loaders.add(dataloader := for_all_ranks(dataloader, super().world_size))  # type: ignore[misc]
        return dataloader

    def all_gather(self, tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
        if self._has_whole_batches:
            return tensor.unsqueeze(0)
        return super().all_gather(tensor, *args, **kwargs)  # type: ignore[misc]


class Strategy(_ParallelStrategy, strategies.DDPStrategy):
    """For `Trainer(strategy=Strategy())`."""

    _holds_a_batch = False  # only within a step, since a DataModule may divide its batch size by the ranks at any time

    def setup(self, trainer: Any) -> None:
        assert self.accelerator and self.model
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        if self._layer_sync and not self._has_whole_batches:  # with whole batches, BatchNorm sees all rows anyway
            self.model = self._layer_sync.apply(self.model)
        self._wrap(self.model)
        if self.lightning_module is not None:
            self.lightning_module._device = self.root_device
        if self._has_whole_batches:
            trainer._accelerator_connector.use_distributed_sampler = False
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                shard_on_loading(optimizer)
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        """Does nothing: the mesh and `offload` decide where the shards are."""

    def block_backward_sync(self) -> Any:
        assert self.model
        return no_sync(self.model)

    def training_step(self, *args: object, **kwargs: object) -> Any:
        """With batch="local" the step is one call of the model, so each rank may use other parts of it."""
        module = self.lightning_module
        assert module is not None
        engine = require_engine(module)
        if not (engine.is_local and module.automatic_optimization):
            with temporarily(self, "_holds_a_batch", True):
                return super().training_step(*args, **kwargs)
        with self.precision_plugin.train_step_context():
            return engine.call(module, module.training_step, args, kwargs)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if self._has_whole_batches else super().reduce(tensor, *args, **kwargs)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._has_whole_batches else super().reduce_boolean_decision(decision, all)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(whole_on_first(checkpoint, self._peers), *args, **kwargs)

    def teardown(self) -> None:
        """The shards stay on their devices, and the model stays parallel."""
        assert self.accelerator
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()


class _FabricNoSync(_BackwardSyncControl):
    """For Fabric's `no_backward_sync`."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return no_sync(module) if enabled else contextlib.nullcontext()


class FabricStrategy(_ParallelStrategy, fabric.DDPStrategy):
    """For `Fabric(strategy=FabricStrategy())`."""

    def __init__(self, mesh: MeshLike = None, **options: Any) -> None:
        require_attributes("lightning", fabric.DDPStrategy, ["_convert_stateful_objects_in_state"])
        super().__init__(mesh, **options)
        self._backward_sync_control = _FabricNoSync()

    def setup_module(self, module: nn.Module) -> Any:
        return self._wrap(module)

    def setup_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        shard_on_loading(optimizer)
        return optimizer

    def module_to_device(self, module: nn.Module) -> None:
        """Does nothing: the mesh and `offload` decide where the shards are."""

    def all_reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if self._has_whole_batches else super().all_reduce(tensor, *args, **kwargs)

    def _convert_stateful_objects_in_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return whole_on_first(super()._convert_stateful_objects_in_state(*args, **kwargs), self._peers)
