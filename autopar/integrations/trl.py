"""What trl's trainers need beyond transformers'. Nothing here runs unless the trainer is one of theirs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import accelerate.utils
import torch
from torch import Tensor

from autopar.integrations.whole_batches import unchanged
from autopar.rules.registry import RULES
from autopar.rules.rule import Rule
from autopar.runtime.kernels.opaque import EMPTY_RESULTS
from autopar.util.scopes import temporarily
from autopar.util.versions import warn_unrecognized

_OPTIONAL = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
# The arguments of the fused head that we know to leave each token's score to itself, and its results as they are.
_TERMS = {"hidden": "t _", "weight": "_ _", "bias": "_", "targets": "t", "support_ids": "t _", "score_ids": "t _"}
_SETTINGS = {"temperature", "chunk_size", "final_logit_softcapping", "logit_scale", "outputs", "vocab_size"}
_UNKNOWN_HEAD = "The numbers stay the same, but the model may run in Python, and its head whole on every rank."


def _by_name(signature: inspect.Signature, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, Any]:
    call = signature.bind(None, *args, **kwargs)  # the first is the function's context
    call.apply_defaults()
    return call.arguments


def _empty_log_probs(signature: inspect.Signature, *args: object, **kwargs: object) -> tuple[Tensor | None, ...]:
    given = _by_name(signature, args, kwargs)
    hidden, score_ids = given["hidden"], given["score_ids"]

    def empty(shape: object, name: str = "") -> Tensor:
        return hidden.new_empty(shape, dtype=torch.bool if name == "is_top1" else torch.float32)

    optional = (empty(hidden.shape[:1], name) if name in given["outputs"] else None for name in _OPTIONAL)
    return empty(hidden.shape[:1]), *optional, None if score_ids is None else empty(score_ids.shape)


def _log_probs_rule(signature: inspect.Signature, *args: object, **kwargs: object) -> Rule:
    """Each token is scored by itself."""
    given = _by_name(signature, args, kwargs)
    operands = [_TERMS[name] for name, x in given.items() if name in _TERMS and x is not None]
    results = ["t", *("t" for name in _OPTIONAL if name in given["outputs"]), *(["t _"] if given["score_ids"] else [])]
    flops = 2.0 * given["hidden"].shape[0] * given["weight"].numel
    return Rule(f"{', '.join(operands)} -> {', '.join(results)}", kind="matmul", flops=flops)


def _splitting_the_head() -> contextlib.AbstractContextManager[None]:
    """Gives trl's fused head a rule, if it is the one that we know."""
    helpers = sys.modules.get("trl.trainer.utils")
    function = getattr(helpers, "_ChunkedLogProbFunction", None)
    signature = inspect.signature(function.forward) if function else inspect.Signature()
    names = set([*signature.parameters][1:])
    if not ({*_TERMS, "outputs"} <= names <= {*_TERMS, *_SETTINGS} and hasattr(helpers, "_use_triton")):
        warn_unrecognized("trl", "the fused head", _UNKNOWN_HEAD)
        return contextlib.nullcontext()
    assert function
    EMPTY_RESULTS[function] = functools.partial(_empty_log_probs, signature)
    RULES[function] = functools.partial(_log_probs_rule, signature)
    # On a GPU it would pick out the labelled rows, whose number would need a new graph in every step.
    return temporarily(helpers, "_use_triton", lambda device: False)


def _first_ranks(tensor: object) -> Any:
    """Every rank has computed all the rewards, but a reward function need not be deterministic."""
    return accelerate.utils.broadcast(accelerate.utils.recursively_apply(torch.clone, tensor))


def _set_seed_alike(seed: int, device_specific: bool = False, **options: object) -> None:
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
        if modules:
            stack.enter_context(_splitting_the_head())
        yield
