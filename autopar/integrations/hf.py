"""transformers' Trainer and its subclasses, such as trl's, for a parallel model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import accelerate
import torch
import transformers
from torch.utils.data import DataLoader
from transformers.trainer import TRAINING_ARGS_NAME

from autopar.api import autoparallelize, no_sync, require_engine, train_step
from autopar.engine.engine import engine_of
from autopar.engine.entries import cover_patches
from autopar.errors import OptionError
from autopar.integrations.accelerate import add_mixed_precision, gathering_no_objects, prepare_whole_batches
from autopar.integrations.trl import as_in_one_process
from autopar.integrations.whole_batches import for_all_ranks, unchanged, warn_of_untested
from autopar.planner.options import MeshLike
from autopar.state.checkpoints import load, save
from autopar.state.export import export, full_state_dict
from autopar.state.folder import require_shared
from autopar.state.hf_weights import is_pretrained
from autopar.state.hooks import peers_of
from autopar.state.pretrained import is_peft, save_on_first
from autopar.state.quantized import num_packed_away
from autopar.util.scopes import temporarily
from autopar.util.versions import require_attributes

T = TypeVar("T")

SHARDS = "autopar"  # the folder within a Trainer's checkpoint that holds ours
# What `_Parallel` overrides or reads, and transformers does not promise to keep.
_NEEDED_OF_TRAINER = (
    "loss_is_scaled_for_ga",
    "create_accelerator_and_postprocess",
    "_get_dataloader",
    "_prepare_inputs",
    "_move_model_to_device",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_load_from_checkpoint",
    "_load_best_model",
)


class _OneProcess(accelerate.Accelerator):
    """Keeps mixed precision, accumulation and the roles of the ranks in saving, and sees one process for all else."""

    num_processes, process_index = 1, 0
    no_sync = staticmethod(no_sync)
    pad_across_processes = staticmethod(unchanged)

    def gather(self, tensor: T) -> T:
        return tensor

    def gather_for_metrics(self, input_data: T, use_gather_object: bool = False) -> T:
        with gathering_no_objects():
            return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: T, reduction: str = "sum", scale: float = 1.0) -> T:
        return accelerate.utils.recursively_apply(torch.clone, tensor)

    def prepare_data_loader(self, data_loader: DataLoader[object], *args: object, **kwargs: object) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return data_loader
        return prepare_whole_batches(self, for_all_ranks(data_loader, 1), on_device=True)


def _hook_embeddings_once(model: Any) -> None:
    """Each `gradient_checkpointing_enable` would add a hook, and so need a new graph. trl calls it in every step."""
    if not getattr(model, "_require_grads_hooks", None):
        type(model).enable_input_require_grads(model)


class _ParallelTrainer(transformers.Trainer):
    """Trains as the stock class does in one process, with a batch of `per_device_train_batch_size` times the ranks.

    Every rank loads that whole batch. So padding, token counts, custom losses and metrics are exactly one process's.
    A model that is not parallel yet is wrapped with `mesh` and the options in `autopar_options`.
    """

    model: Any

    def _set_up(self, construct: Callable[[], None], mesh: MeshLike, options: Mapping[str, object] | None) -> None:
        """A subclass may attach adapters and replace `forward` in its constructor, so the model is wrapped after it."""
        require_attributes("transformers", transformers.Trainer, _NEEDED_OF_TRAINER)
        warn_of_untested("transformers", "accelerate", "trl", "peft")
        self._mesh, self._options = mesh, dict(options or {})
        with as_in_one_process(type(self)):
            construct()
        self._wrapped(self.model, self._options)
        self.args.average_tokens_across_devices = False

    def _wrapped(self, model: torch.nn.Module, options: Mapping[str, object]) -> torch.nn.Module:
        engine = engine_of(model) or require_engine(
            autoparallelize(model, self._mesh, **{**options, "batch": "global"})
        )
        if engine.world.size != self.args.world_size:
            raise OptionError(
                f"The model is on {engine.world.size} ranks, but the Trainer runs on {self.args.world_size}."
            )
        engine.setup.options = dataclasses.replace(engine.setup.options, batch="global")
        if "_original_forward" not in vars(model):
            cover_patches(model)
        for part in filter(is_pretrained, model.modules()):
            vars(part)["enable_input_require_grads"] = functools.partial(_hook_embeddings_once, part)
        return model

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        return self._wrapped(super().call_model_init(trial), self._options)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.args.n_gpu > 1:
            raise OptionError(
                "autopar takes the place of DeepSpeed, FSDP and DataParallel. Start it with plain torchrun."
            )
        self.accelerator.__class__ = _OneProcess
        vars(self.accelerator)["prepare_model"] = self._prepare_model
        self.gather_function = self.accelerator.gather_for_metrics

    def _prepare_model(self, model: torch.nn.Module, *args: object, **kwargs: object) -> torch.nn.Module:
        """Another model than the trained one, such as a reference model, only evaluates. So it is sharded."""
        options = self._options
        if model is not self.model and not engine_of(model):
            options = {key: value for key, value in options.items() if key not in ("plan", "pins", "memory_limit")}
            options["strategy"] = "zero3" if options.get("strategy", "auto") == "auto" else options["strategy"]
            if kwargs.get("evaluation_mode"):
                model.requires_grad_(False)
        add_mixed_precision(self.accelerator, self._wrapped(model, options))
        return model

    def _precompute_ref_logps(self, *args: object, **kwargs: object) -> Any:
        """trl's. It calls the model from the constructor, and only wrapping moves that to the device."""
        self._wrapped(self.model, self._options)
        return super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        return super()._get_dataloader(dataset, description, batch_size * self.args.world_size, *args, **kwargs)

    def _whole_batch_size(self, name: str) -> contextlib.AbstractContextManager[None]:
        """For code that takes the size of the batch at hand from the arguments."""
        return temporarily(self.args, name, getattr(self.args, name) * self.args.world_size)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.save_strategy != "no":  # the first save may be hours away
            require_shared(Path(str(self.args.output_dir)), peers_of(self.model))
        with as_in_one_process(type(self)):
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with as_in_one_process(type(self)), self._whole_batch_size("per_device_eval_batch_size"):
            return super().evaluation_loop(*args, **kwargs)

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        is_padded = not isinstance(inputs, Mapping) or "attention_mask" in inputs  # raw rows are padded later
        for each in (model, getattr(self, "ref_model", None)):
            if each is not None and (engine := engine_of(each)):
                engine.compiler.capturer.expects_new_shapes = is_padded
        with self._whole_batch_size("per_device_train_batch_size"):
            if not self._takes_the_models_loss(inputs):
                return super().training_step(model, inputs, num_items_in_batch)
            model.train()
            getattr(self.optimizer, "train", lambda: None)()
            inputs = dict(self._prepare_inputs(inputs))
        is_counted = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        if is_counted:
            inputs["num_items_in_batch"] = num_items_in_batch
        is_scaled = is_counted if self.loss_is_scaled_for_ga is None else self.loss_is_scaled_for_ga
        share, scaler = 1 if is_scaled else 1 / self.current_gradient_accumulation_steps, self.accelerator.scaler
        scale = share if scaler is None else scaler.scale(torch.tensor(float(share), device=self.args.device))
        with self.compute_loss_context_manager():
            return train_step(model, loss_scale=scale, **inputs) * share

    def _takes_the_models_loss(self, inputs: dict[str, torch.Tensor]) -> bool:
        """Whether a step is nothing but the model's own loss and its backward pass, which `train_step` can run."""
        own = [name for name in ("training_step", "compute_loss") if name in vars(self)]
        subclasses = [
            cls for cls in type(self).__mro__ if cls is not _ParallelTrainer and issubclass(cls, transformers.Trainer)
        ]
        own += [name for cls in subclasses[:-1] for name in ("training_step", "compute_loss") if name in vars(cls)]
        is_plain = not (own or self.label_smoother or self.compute_loss_func or "lomo" in self.args.optim)
        returns_a_dict = is_pretrained(self.model) or is_peft(self.model)
        return is_plain and returns_a_dict and self.model.config.return_dict and "return_dict" not in inputs

    def floating_point_ops(self, inputs: Any) -> Any:
        operations = super().floating_point_ops(inputs) / self.args.world_size  # they are summed over the ranks
        if operations and (uncounted := num_packed_away(self.model)):
            operations += uncounted * operations / self.model.num_parameters(exclude_embeddings=True)
        return operations

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """Does nothing: the mesh and `offload` decide where the shards are."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Call it on every rank."""
        folder = Path(output_dir or self.args.output_dir or ".")
        if is_pretrained(self.model) or not hasattr(self.model, "save_pretrained"):
            export(folder, self.model)
        elif is_peft(self.model):
            save_on_first(self.model, folder)
        elif whole := full_state_dict(self.model):
            self._save(os.fspath(folder), whole)
        if self.args.should_save and folder.exists():
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.lr_scheduler
        state = self.lr_scheduler.state_dict()
        save(Path(output_dir, SHARDS), self.model, self._own_optimizer, state, frozen=not is_peft(self.model))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # it finds files only in a stock trainer's checkpoint
        if checkpoint and self.lr_scheduler and Path(checkpoint, SHARDS).exists():
            self.lr_scheduler.load_state_dict(load(Path(checkpoint, SHARDS), self.model, self._own_optimizer))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The ranks have the same generators, so the first's file serves any number of them."""
        files = [Path(checkpoint or "", name) for name in ("rng_state_0.pth", "rng_state.pth")]
        if checkpoint and any(file.exists() for file in files):
            arguments = types.SimpleNamespace(
                world_size=1 + files[0].exists(), process_index=0, parallel_mode=self.args.parallel_mode
            )
            with temporarily(self, "args", arguments):
                super()._load_rng_state(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        shards = Path(resume_from_checkpoint, SHARDS)
        if shards.exists() or not hasattr(self.model, "load_adapter") or is_pretrained(self.model):
            load(shards if shards.exists() else resume_from_checkpoint, self.model)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint
        self.accelerator.wait_for_everyone()
        self._load_from_checkpoint(self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()  # before the first rank clears checkpoints away

    @property
    def _own_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)


class Trainer(_ParallelTrainer):
    """In place of `transformers.Trainer`. It takes `mesh` and `autopar_options` as well."""

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        mesh: MeshLike = None,
        autopar_options: Mapping[str, object] | None = None,
        **kwargs: Any,
    ) -> None:
        self._set_up(functools.partial(super().__init__, model, *args, **kwargs), mesh, autopar_options)


@functools.cache
def parallel(cls: type) -> Any:
    """A subclass of a Trainer class that trains a parallel model. It takes `mesh` and `autopar_options` as well."""
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise OptionError(f"parallel takes a subclass of transformers.Trainer, such as trl.SFTTrainer, not {cls!r}.")
    if issubclass(cls, _ParallelTrainer):
        return cls
    if cls is transformers.Trainer:
        return Trainer

    def __init__(
        self: Any, *args: Any, mesh: MeshLike = None, autopar_options: Mapping[str, object] | None = None, **kwargs: Any
    ) -> None:
        self._set_up(functools.partial(super(subclass, self).__init__, *args, **kwargs), mesh, autopar_options)

    members = {"__init__": __init__, "__doc__": _ParallelTrainer.__doc__, "__module__": __name__}
    subclass: Any = type(cls.__name__, (_ParallelTrainer, cls), members)
    return subclass
