"""transformers' Trainer for a parallel model."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from transformers.trainer import TRAINING_ARGS_NAME

from autopar.api import autoparallelize, no_sync, require_engine
from autopar.engine.engine import engine_of
from autopar.errors import OptionError
from autopar.runtime.call.outputs import LazyTensor
from autopar.state.checkpoints import load, save
from autopar.state.export import export, full_state_dict
from autopar.state.hf_weights import is_pretrained
from autopar.util.scopes import temporarily

SHARDS = "autopar"  # the folder within a Trainer's checkpoint that holds ours


class Trainer(transformers.Trainer):
    """Trains as the stock Trainer does in one process, with a batch of `per_device_train_batch_size` times the ranks.

    Every rank loads that whole batch. So padding, token counts, custom losses and metrics are exactly one process's.
    A model that is not parallel yet is wrapped with `mesh` and the options in `autopar_options`.
    """

    model: Any

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        mesh: Any = None,
        autopar_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._mesh, self._options = mesh, dict(autopar_options or {})
        super().__init__(None if model is None else self._wrapped(model), *args, **kwargs)
        self._num_ranks = require_engine(self.model).world.size
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.args.n_gpu > 1:
            raise OptionError(
                "autopar takes the place of DeepSpeed, FSDP and DataParallel. Start it with plain torchrun."
            )
        if self._num_ranks != self.args.world_size:
            raise OptionError(
                f"The model is on {self._num_ranks} ranks, but the Trainer runs on {self.args.world_size}."
            )
        self.args.average_tokens_across_devices = False

    def _wrapped(self, model: Any) -> Any:
        engine = engine_of(model) or require_engine(autoparallelize(model, self._mesh, **self._options))
        engine.planner.options = dataclasses.replace(engine.planner.options, batch="global")
        return model

    def call_model_init(self, trial: Any = None) -> Any:
        return self._wrapped(super().call_model_init(trial))

    def create_accelerator_and_postprocess(self) -> None:
        """Accelerate keeps mixed precision and gradient accumulation, and sees one process for all else."""
        super().create_accelerator_and_postprocess()
        vars(self.accelerator).update(
            prepare_model=self._prepare_model,
            prepare_data_loader=self._prepare_data_loader,
            no_sync=no_sync,
            gather=_unchanged,
            pad_across_processes=_unchanged,
        )

    def _prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self.accelerator.native_amp and "_original_forward" not in vars(model):
            model._original_forward = forward = model.forward

            @functools.wraps(forward)
            def mixed(*args: Any, **kwargs: Any) -> Any:
                with self.accelerator.autocast():
                    return recursively_apply(torch.Tensor.float, forward(*args, **kwargs), test_type=_needs_upcast)

            model.forward = mixed
        return model

    def _prepare_data_loader(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(loader, "_is_accelerate_prepared", False):
            return loader
        if isinstance(seeding := loader.worker_init_fn, functools.partial) and "rank" in seeding.keywords:
            loader.worker_init_fn = functools.partial(seeding, rank=0)
        settings = self.accelerator.dataloader_config
        return prepare_data_loader(
            loader,
            self.accelerator.device,
            num_processes=1,
            process_index=0,
            put_on_device=True,
            dispatch_batches=False,
            use_seedable_sampler=settings.use_seedable_sampler,
            data_seed=settings.data_seed,
            non_blocking=settings.non_blocking,
        )

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        return super()._get_dataloader(dataset, description, batch_size * self._num_ranks, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The stock loop weights each batch's loss by the per-device size, and every rank has the whole batch."""
        size = self.args.per_device_eval_batch_size * self._num_ranks
        with temporarily(self.args, "per_device_eval_batch_size", size):
            return super().evaluation_loop(*args, **kwargs)

    def floating_point_ops(self, inputs: Any) -> Any:
        return super().floating_point_ops(inputs) / self._num_ranks  # they are summed over the ranks

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """Does nothing: the mesh and `offload` decide where the shards are."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Call it on every rank."""
        folder = Path(output_dir or self.args.output_dir or ".")
        if is_pretrained(self.model) or not hasattr(self.model, "save_pretrained"):
            export(folder, self.model)
            if self.args.should_save:
                if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
        else:  # such as peft, which picks its own part of the weights
            whole = full_state_dict(self.model)
            if whole and self.args.should_save:
                self._save(os.fspath(folder), whole)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.lr_scheduler
        save(Path(output_dir, SHARDS), self.model, self._own_optimizer, self.lr_scheduler.state_dict())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and self.lr_scheduler and Path(checkpoint, SHARDS).exists():
            self.lr_scheduler.load_state_dict(load(Path(checkpoint, SHARDS), self.model, self._own_optimizer))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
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


def _unchanged(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


def _needs_upcast(value: Any) -> bool:
    """Whether to upcast an output. Lazy logits stay in 16 bits, or each step would all-gather them."""
    eager = torch.is_tensor(value) and not isinstance(value, LazyTensor)
    return eager and value.dtype in (torch.float16, torch.bfloat16)
