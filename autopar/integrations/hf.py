"""transformers' Trainer and its subclasses, such as trl's, for a parallel model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINING_ARGS_NAME

from autopar.api import no_sync, train_step
from autopar.cost.presets import nearest_preset
from autopar.engine.engine import engine_of
from autopar.engine.entries import cover_patches
from autopar.errors import OptionError
from autopar.integrations.accelerate import add_mixed_precision, options_of
from autopar.integrations.ddp import checked_options, in_place_of_ddp, warn_of_untested
from autopar.integrations.trl import capturing_the_head
from autopar.planner.options import MeshLike
from autopar.state.checkpoints import load, save
from autopar.state.export import export
from autopar.state.folder import require_shared
from autopar.state.hf_weights import is_pretrained
from autopar.state.hooks import peers_of
from autopar.state.pretrained import is_peft, saved_parameters, showing_whole_weights
from autopar.state.quantized import num_packed_away
from autopar.state.whole import is_sharded
from autopar.util.scopes import temporarily
from autopar.util.versions import require_attributes

SHARDS = "autopar"  # the folder within a Trainer's checkpoint that holds ours
# What `_Parallel` overrides or reads, and transformers does not promise to keep.
_NEEDED_OF_TRAINER = (
    "loss_is_scaled_for_ga",
    "create_accelerator_and_postprocess",
    "_save",
    "_prepare_inputs",
    "_move_model_to_device",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
    "_load_from_checkpoint",
    "_load_best_model",
)
_SMALL_SHARE = 1 / 16  # of a device's memory. A model that only evaluates stays whole up to this size.


def _hook_embeddings_once(model: Any) -> None:
    """Each `gradient_checkpointing_enable` would add a hook, and so need a new graph. trl calls it in every step."""
    if not getattr(model, "_require_grads_hooks", None):
        type(model).enable_input_require_grads(model)


class _ParallelTrainer(transformers.Trainer):
    """Trains as the stock class does under DDP.

    A model that is not parallel yet is wrapped with `mesh` and the options in `autopar_options`.
    """

    model: Any

    def _set_up(self, construct: Callable[[], None], mesh: MeshLike, options: Mapping[str, object] | None) -> None:
        """A subclass may attach adapters and replace `forward` in its constructor, so the model is wrapped after it."""
        require_attributes("transformers", transformers.Trainer, _NEEDED_OF_TRAINER)
        warn_of_untested("transformers", "accelerate", "trl", "peft")
        self._mesh, self._options = mesh, checked_options(options)
        with capturing_the_head(type(self)):
            construct()
        self._wrapped(self.model, self._options)

    def _wrapped(self, model: torch.nn.Module, options: Mapping[str, object]) -> torch.nn.Module:
        in_place_of_ddp(model, self._mesh, options)
        if "_original_forward" not in vars(model):
            cover_patches(model)
        for part in filter(is_pretrained, model.modules()):
            vars(part)["enable_input_require_grads"] = functools.partial(_hook_embeddings_once, part)
        return model

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        return self._wrapped(super().call_model_init(trial), self._options)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.n_gpu > 1:
            raise OptionError("autopar takes the place of DataParallel. Start it with torchrun.")
        self._options = options_of(self.accelerator) | self._options
        vars(self.accelerator).update(prepare_model=self._prepare_model, no_sync=no_sync)

    def _prepare_model(self, model: torch.nn.Module, *args: object, **kwargs: object) -> torch.nn.Module:
        """Another model than the trained one, such as a reference model, only evaluates. A large one is sharded."""
        options = self._options
        if model is not self.model and not engine_of(model):
            options = {key: value for key, value in options.items() if key not in ("plan", "pins", "memory_limit")}
            small = _SMALL_SHARE * nearest_preset(self.args.device.type).usable_memory
            if options.get("strategy", "auto") == "auto" and sum(p.nbytes for p in model.parameters()) > small:
                options["strategy"] = "zero3"
            if kwargs.get("evaluation_mode"):
                model.requires_grad_(False)
        add_mixed_precision(self.accelerator, self._wrapped(model, options))
        return model

    def _precompute_ref_logps(self, *args: object, **kwargs: object) -> Any:
        """trl's. It calls the model from the constructor, and only wrapping moves that to the device."""
        self._wrapped(self.model, self._options)
        return super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.save_strategy != "no":  # the first save may be hours away
            require_shared(Path(str(self.args.output_dir)), peers_of(self.model))
        with capturing_the_head(type(self)):
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with capturing_the_head(type(self)):
            return super().evaluation_loop(*args, **kwargs)

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        is_padded = not isinstance(inputs, Mapping) or "attention_mask" in inputs  # raw rows are padded later
        embeds_sentences = any(cls.__module__.startswith("sentence_transformers.") for cls in type(self).__mro__)
        for each in (model, getattr(self, "ref_model", None)):
            if each is not None and (engine := engine_of(each)):
                engine.capturer.expects_new_shapes = is_padded
                engine.capturer.reads_pooled_outputs = embeds_sentences
        engine = engine_of(model)
        with temporarily(engine.state, "awaits_common_call", self._has_a_known_step()) if engine else nullcontext():
            if self._takes_the_models_loss(inputs):
                return self._step_on_the_models_loss(model, inputs, num_items_in_batch)
            return super().training_step(model, inputs, num_items_in_batch)

    def _has_a_known_step(self) -> bool:
        """Whether each rank is sure to go back through its first call with gradients, as in the stock code."""
        steps = ("training_step", "compute_loss", "_compute_loss")
        owners = [x for x in type(self).__mro__ if x is not _ParallelTrainer and not vars(x).keys().isdisjoint(steps)]
        is_stock = all(x.__module__.startswith(("transformers.", "trl.trainer.")) for x in owners)
        return is_stock and vars(self).keys().isdisjoint(steps) and not self.compute_loss_func

    def _step_on_the_models_loss(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        model.train()
        getattr(self.optimizer, "train", lambda: None)()
        inputs = dict(self._prepare_inputs(inputs))
        is_counted = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        if is_counted:
            inputs["num_items_in_batch"] = num_items_in_batch
        is_scaled = is_counted if self.loss_is_scaled_for_ga is None else self.loss_is_scaled_for_ga
        share, scaler = 1 if is_scaled else 1 / self.current_gradient_accumulation_steps, self.accelerator.scaler
        if is_counted and self.args.average_tokens_across_devices:  # the count is of all ranks, which average
            share *= self.accelerator.num_processes
        scale = share if scaler is None else scaler.scale(torch.tensor(float(share), device=self.args.device))
        with self.compute_loss_context_manager():
            return train_step(model, loss_scale=scale, **inputs) * share

    def _takes_the_models_loss(self, inputs: dict[str, torch.Tensor]) -> bool:
        """Whether a step is nothing but the model's own loss and its backward pass, which `train_step` can run."""
        has_own_loss = self._overrides("training_step", "compute_loss") or self.compute_loss_func
        is_plain = not (has_own_loss or self.label_smoother or "lomo" in self.args.optim)
        returns_a_dict = is_pretrained(self.model) or is_peft(self.model)
        return is_plain and returns_a_dict and self.model.config.return_dict and "return_dict" not in inputs

    def _overrides(self, *names: str) -> bool:
        """Whether a subclass or the script has replaced one of the stock methods."""
        classes = [x for x in type(self).__mro__ if x is not _ParallelTrainer and issubclass(x, transformers.Trainer)]
        return any(name in vars(each) for each in (self, *classes[:-1]) for name in names)

    def floating_point_ops(self, inputs: Any) -> Any:
        operations = super().floating_point_ops(inputs)
        if operations and (uncounted := num_packed_away(self.model)):
            operations += uncounted * operations / self.model.num_parameters(exclude_embeddings=True)
        return operations

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """Does nothing: the mesh and `offload` decide where the shards are."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Sharded weights need every rank. The class's own code gets them whole, on the first."""
        weights = saved_parameters(self.model, {})
        needs_all = is_sharded(weights)
        if needs_all and is_pretrained(self.model) and not self._overrides("save_model", "_save"):
            self._export(Path(output_dir or self.args.output_dir or "."))
        else:
            shown = weights if needs_all or self.args.should_save else ()
            with showing_whole_weights(self.model, shown, on_first=needs_all):
                super().save_model(output_dir, _internal_call=True)
        if needs_all:
            self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save and (self.is_world_process_zero() or not is_sharded([*self.model.parameters()])):
            super()._save(*args, **kwargs)

    def _export(self, folder: Path) -> None:
        """The stock files, written one weight at a time."""
        export(folder, self.model)
        if self.args.should_save and folder.exists():
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.lr_scheduler
        state = self.lr_scheduler.state_dict()
        save(Path(output_dir, SHARDS), self.model, self._own_optimizer, state, frozen=not is_peft(self.model))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # it finds files only in a stock trainer's checkpoint
        if checkpoint and self.lr_scheduler and Path(checkpoint, SHARDS).exists():
            self.lr_scheduler.load_state_dict(load(Path(checkpoint, SHARDS), self.model, self._own_optimizer))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        shards = Path(resume_from_checkpoint, SHARDS)
        has_adapters = hasattr(self.model, "load_adapter") and not is_pretrained(self.model)
        if shards.exists() or not (has_adapters or self._overrides("_load_from_checkpoint")):
            load(shards if shards.exists() else resume_from_checkpoint, self.model)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint)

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
