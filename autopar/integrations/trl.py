"""What trl's trainers need beyond transformers'. Nothing here runs unless the trainer is one of theirs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.planner.derived_rules import LINEAR_BACKWARDS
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


def capturing_the_head(trainer_class: type) -> contextlib.AbstractContextManager[None]:
    """Gives trl's fused head a rule, if it is the one that we know."""
    if not any(cls.__module__.startswith("trl.") for cls in trainer_class.__mro__):
        return contextlib.nullcontext()
    helpers = sys.modules.get("trl.trainer.utils")
    function = getattr(helpers, "_ChunkedLogProbFunction", None)
    signature = inspect.signature(function.forward) if function else inspect.Signature()
    names = set([*signature.parameters][1:])
    if not ({*_TERMS, "outputs"} <= names <= {*_TERMS, *_SETTINGS} and hasattr(helpers, "_use_triton")):
        warn_unrecognized("trl", "the fused head", _UNKNOWN_HEAD)
        return contextlib.nullcontext()
    assert function
    EMPTY_RESULTS[function] = functools.partial(_empty_log_probs, signature)
    LINEAR_BACKWARDS.add(function)
    RULES[function] = functools.partial(_log_probs_rule, signature)
    # On a GPU it would pick out the labelled rows, whose number would need a new graph in every step.
    return temporarily(helpers, "_use_triton", lambda device: False)
