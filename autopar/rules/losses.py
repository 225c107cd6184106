"""Losses over classes and sequences. Normalization has taken their reductions over the batch out."""

from __future__ import annotations

from typing import Any

import torch

from autopar.ir.graph import TensorType
from autopar.ir.operators import Hole
from autopar.rules.registry import register
from autopar.rules.rule import KernelCall, Place, Rule, call, dims, line
from autopar.runtime.kernels import head, scores, sequences, vocabulary

aten = torch.ops.aten


@register(head.head_loss)
def head_loss(
    x: TensorType, weight: TensorType, bias: Any, target: TensorType, classes: Any, factors: Any, *settings: object
) -> Rule:
    def local(place: Place, *operands: object) -> KernelCall | None:
        given = iter(operands)
        tensors = [each and next(given) for each in (x, weight, bias, target, classes, factors)]
        if place.is_split("v"):
            return call(head.head_loss, *tensors, *settings, place.offset("v"), place.group("v"))
        return None

    rows, flipped = " ".join(dims(x.ndim - 1)), settings[0]
    terms = [
        f"{rows} _",
        "_ v" if flipped else "v _",
        bias and "v",
        f"({rows})",
        classes and "_",
        factors and f"({rows})",
    ]
    text = ", ".join(filter(None, terms)) + " -> "
    return Rule(text, kind="loss", local=local, ranged=("v",), exchanges={"v": (1, 0)}, runs_empty=True)


@register(scores.head_scores)
def head_scores(scoring: scores.Scoring, differentiable: object, *operands: TensorType) -> Rule:
    rows = dims(operands[0].ndim - 1)

    def term(form: scores.Form) -> list[str]:
        tokens = rows if form.leading == len(rows) else [f"({' '.join(rows)})"] * form.leading
        return [*tokens, *"_" * len(form.tail)]

    return Rule(line([*map(term, scoring.operands)], [term(form) for _, form in scoring.results]), kind="loss")


@register(vocabulary.cross_entropy)
def cross_entropy(logits: TensorType, target: TensorType, weight: TensorType | None, *settings: object) -> Rule:
    def local(place: Place, logits: Hole, target: Hole, weight: Hole | None = None) -> KernelCall | None:
        if not place.is_split("v"):
            return None
        return call(vocabulary.cross_entropy, logits, target, weight, *settings, place.offset("v"), place.group("v"))

    return Rule("... v, ..., _ -> ...", kind="loss", local=local, ranged=("v",), exchanges={"v": (1, 0)})


@register(vocabulary.pick)
def pick(x: TensorType, indices: TensorType, ignore_index: int) -> Rule:
    def local(place: Place, x: Hole, indices: Hole) -> KernelCall:
        return call(vocabulary.pick, x, indices, ignore_index, place.offset("v"))

    return Rule("... v, ... -> ...", kind="loss", local=local, ranged=("v",))


@register(aten.multi_margin_loss.default)
def multi_margin(
    x: TensorType, target: TensorType, p: object = 1, margin: object = 1, weight: object = None, reduction: int = 1
) -> str | None:
    return "n _, n, _ -> n" if x.ndim == 2 and not reduction else None


@register(aten.multilabel_margin_loss_forward.default)
def multilabel_margin(x: TensorType, target: TensorType, reduction: int) -> str | None:
    return "n _, n _ -> n, n _" if x.ndim == 2 and not reduction else None


@register(sequences.ctc_loss)
def ctc_loss(log_probs: TensorType, targets: TensorType, *others: object) -> Rule:
    labels = "n _" if targets.ndim == 2 else "_"
    return Rule(f"_ n _, {labels}, n, n, n -> n", kind="loss", ranged=("n",))
