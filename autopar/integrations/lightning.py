"""Strategies for Lightning's Trainer and for Fabric.

Both train as the stock ones do under DDP. Checkpoints are the stock files, and load on any number of ranks.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lightning.fabric import strategies as fabric
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.pytorch import strategies
from torch import nn
from torch.overrides import TorchFunctionMode

from autopar.api import no_sync, require_engine
from autopar.integrations.ddp import checked_options, in_place_of_ddp, warn_of_untested
from autopar.planner.options import MeshLike
from autopar.runtime.comm.world import Peers
from autopar.state.lazy import lazy_init
from autopar.state.optimizers import shard_on_loading
from autopar.state.whole import whole_on_first
from autopar.util.versions import require_attributes

_LAUNCH_OPTIONS = ("cluster_environment", "checkpoint_io", "process_group_backend", "start_method")


class _ParallelStrategy:
    """What the two strategies share. It comes before Lightning's DDPStrategy, which starts the ranks."""

    root_device: torch.device

    def __init__(self, mesh: MeshLike = None, **options: Any) -> None:
        """`options` are those of `autoparallelize`, and the ones by which DDPStrategy starts its ranks."""
        warn_of_untested("lightning")
        super().__init__(**{name: options.pop(name) for name in _LAUNCH_OPTIONS if name in options})
        self._mesh, self._options, self._peers = mesh, checked_options(options), Peers()

    def _wrap(self, module: nn.Module) -> nn.Module:
        self._peers = in_place_of_ddp(module, self._mesh, {"device": self.root_device.type} | self._options).world
        return module


class Strategy(_ParallelStrategy, strategies.DDPStrategy):
    """For `Trainer(strategy=Strategy())`."""

    def setup(self, trainer: Any) -> None:
        assert self.accelerator and self.model
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        if self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self._wrap(self.model)
        if self.lightning_module is not None:
            self.lightning_module._device = self.root_device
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

    def _as_one_call(
        self, name: str, context: contextlib.AbstractContextManager[None], *args: Any, **kwargs: Any
    ) -> Any:
        """As under DDP, each rank may use other parts of the model in a step."""
        assert self.lightning_module is not None
        with context:
            return require_engine(self.lightning_module).call_method(getattr(self.lightning_module, name), args, kwargs)

    def training_step(self, *args: object, **kwargs: object) -> Any:
        if self.lightning_module is not None and not self.lightning_module.automatic_optimization:
            return super().training_step(*args, **kwargs)  # it runs backward itself
        return self._as_one_call("training_step", self.precision_plugin.train_step_context(), *args, **kwargs)

    def validation_step(self, *args: object, **kwargs: object) -> Any:
        return self._as_one_call("validation_step", self.precision_plugin.val_step_context(), *args, **kwargs)

    def test_step(self, *args: object, **kwargs: object) -> Any:
        return self._as_one_call("test_step", self.precision_plugin.test_step_context(), *args, **kwargs)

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


class _DrawingAside(TorchFunctionMode):
    """`empty_init` skips torch's initialisers. Here they run, and leave the script's random numbers as they are."""

    def __init__(self) -> None:
        super().__init__()
        seed = torch.initial_seed() // 2 + 1
        self._generator = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        if getattr(func, "__module__", None) == "torch.nn.init" and (kwargs or {}).get("generator", False) is None:
            kwargs = kwargs | {"generator": self._generator(kwargs["tensor"].device)}
        return func(*args, **kwargs or {})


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

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """The model is built lazily, so no rank ever holds it whole. A weight that is loaded is never initialised."""
        aside = _DrawingAside() if empty_init else contextlib.nullcontext()
        with super().module_init_context(empty_init=False), lazy_init(), aside:
            yield

    def _convert_stateful_objects_in_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return whole_on_first(super()._convert_stateful_objects_in_state(*args, **kwargs), self._peers)
