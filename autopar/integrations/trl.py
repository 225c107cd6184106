"""What trl's trainers need beyond transformers'. Nothing here runs unless the trainer is one of theirs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import accelerate.utils
import torch
from torch import Tensor

from autopar.integrations.whole_batches import unchanged
from autopar.rules.registry import RULES
from autopar.rules.rule import Rule
from autopar.runtime.kernels.opaque import EMPTY_RESULTS
from autopar.util.scopes import temporarily

_OPTIONAL = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def _empty_log_probs(hidden: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    *_, outputs, _, score_ids = args

    def empty(shape: Any, name: str = "") -> Tensor:
        return hidden.new_empty(shape, dtype=torch.bool if name == "is_top1" else torch.float32)

    optional = (empty(hidden.shape[:1], name) if name in outputs else None for name in _OPTIONAL)
    return empty(hidden.shape[:1]), *optional, None if score_ids is None else empty(score_ids.shape)


def _log_probs_rule(hidden: Any, weight: Any, bias: Any, targets: Any, *args: Any) -> Rule:
    """Each token is scored by itself."""
    *_, outputs, support_ids, score_ids = args
    terms = {"t _": hidden, "_ _": weight, "_": bias, "t": targets}
    operands = [term for term, x in terms.items() if x is not None] + ["t _" for x in (support_ids, score_ids) if x]
    results = ["t", *("t" for name in _OPTIONAL if name in outputs), *(["t _"] if score_ids else [])]
    flops = 2.0 * hidden.shape[0] * weight.shape[0] * weight.shape[1]
    return Rule(f"{', '.join(operands)} -> {', '.join(results)}", kind="matmul", flops=flops)


def _first_ranks(tensor: Any) -> Any:
    """Every rank has computed all the rewards, but a reward function need not be deterministic."""
    return accelerate.utils.broadcast(accelerate.utils.recursively_apply(torch.clone, tensor))


def _set_seed_alike(seed: int, device_specific: bool = False, **options: Any) -> None:
    accelerate.utils.set_seed(seed, **options)


_AS_IN_ONE_PROCESS = {"gather": _first_ranks, "gather_object": unchanged, "set_seed": _set_seed_alike}


@contextlib.contextmanager
def as_in_one_process(trainer_class: type) -> Iterator[None]:
    """trl's modules gather and seed through accelerate's functions, which would see several processes."""
    modules = {sys.modules[cls.__module__] for cls in trainer_class.__mro__ if cls.__module__.startswith("trl.")}
    with contextlib.ExitStack() as stack:
        for module in modules:
            for name, replacement in _AS_IN_ONE_PROCESS.items():
                if getattr(module, name, None) is getattr(accelerate.utils, name):
                    stack.enter_context(temporarily(module, name, replacement))
        helpers = sys.modules.get("trl.trainer.utils")
        if modules and (function := getattr(helpers, "_ChunkedLogProbFunction", None)):
            EMPTY_RESULTS[function], RULES[function] = _empty_log_probs, _log_probs_rule
            # On a GPU it would pick out the labelled rows, whose number would need a new graph in every step.
            stack.enter_context(temporarily(helpers, "_use_triton", lambda device: False))
        yield
