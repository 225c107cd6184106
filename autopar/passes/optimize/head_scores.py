"""Fuses heads with whatever reduces their logits to a few numbers for each token, however the loss spells that.

logits = linear(x, w)
scores = log_softmax(div(logits, 0.7))                 ->   chosen, entropy = head_scores(x, w, ids)
chosen = gather(scores, ids)
entropy = sum(mul(exp(scores), scores), -1)

A teacher's head joins the student's where an operator reads both.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autopar._torch import OpOverload
from autopar.ir import nodes as ir
from autopar.ir.graph import is_last_dim
from autopar.ir.operators import Hole, Signature
from autopar.ir.sharded_graph import ShardedGraph
from autopar.ir.sizes import as_planned, formulas_in
from autopar.passes.optimize.fused_operators import fused_node
from autopar.runtime.kernels import vocabulary
from autopar.runtime.kernels.scores import Form, Scoring, head_scores
from autopar.search.fusions import least_chunk_rows
from autopar.search.target import Target

aten = torch.ops.aten
TITLE = "fuse the head with its log-probabilities"
Makers = Mapping[ir.Value, ir.Node]
Users = Mapping[ir.Value, Sequence[ir.Node]]
_LEAST_CHUNKS = 4
_SHARED = Form(0, ())
_COPIES = (aten._to_copy.default, aten.clone.default, aten.detach.default)
_ON_CLASSES = (vocabulary.cross_entropy, vocabulary.pick)
# These take a dimension as their second argument.
_ALONG: tuple[object, ...] = (
    aten.softmax.int,
    aten.log_softmax.int,
    aten.logsumexp.default,
    aten.gather.default,
    aten.slice.Tensor,
    aten.sum.dim_IntList,
    aten.mean.dim,
    aten.amax.default,
    aten.argmax.default,
    aten.select.int,
)


class _Unfusable(Exception):
    """An operator on the logits cannot run on some tokens at a time."""


def _is_head(node: ir.Node | None) -> bool:
    if not (isinstance(node, ir.Op) and node.signature.target is aten.linear.default and node.inputs[1].type.ndim == 2):
        return False
    classes, width = as_planned(node.inputs[1].type.shape)
    return classes >= 2 * width and node.inputs[0].type.ndim > 1


def _is_along_last(op: Signature) -> bool:
    return op.target in _ALONG and len(op.args) > 1 and is_last_dim(op.args[1], op.operands[0].ndim)


class _Region:
    """The operators that make or read logits, starting from one head, and those that lie between them."""

    def __init__(self, graph: ShardedGraph, head: ir.Op, makers: Makers, users: Users) -> None:
        self._graph, self._head = graph, head
        self._makers, self._users = makers, users
        self._leading, self._width = head.inputs[0].type.shape[:-1], as_planned(head.inputs[0].type.shape[-1])
        self.forms: dict[ir.Value, Form] = {}  # of the operands and the steps' results
        self.members: set[ir.Node] = set()
        self._add(head)
        while between := self.descendants().intersection(ir.needed_for(self._operands(), graph.nodes)):
            for node in filter(between.__contains__, graph.nodes):
                self._add(node)
        self.nodes: list[Any] = [node for node in graph.nodes if node in self.members]

    def descendants(self) -> set[ir.Node]:
        found, values = set[ir.Node](), {x for node in self.members for x in node.outputs}
        for node in self._graph.nodes:
            if node not in self.members and not values.isdisjoint(node.inputs):
                found.add(node)
                values.update(node.outputs)
        return found

    def _operands(self) -> list[ir.Value]:
        return [x for x in self.forms if self._makers.get(x) not in self.members]

    def _form(self, value: ir.Value) -> Form:
        shape, count = value.type.shape, len(self._leading)
        if repr(shape[:count]) != repr(self._leading):
            count = 1 if as_planned(shape[:1]) == (math.prod(as_planned(self._leading)),) else 0
        if not count or len(shape) > count + 1 or formulas_in(shape[count:]):
            raise _Unfusable
        return Form(count, shape[count:])

    def _is_wide(self, value: ir.Value) -> bool:
        return self.forms[value].leading > 0 and math.prod(self.forms[value].tail) > self._width

    def _forms_of(self, node: ir.Op) -> list[Form]:
        """Of its operands and its result."""
        op, (first, *others), (result,) = node.signature, node.inputs, node.outputs
        if op.target is aten.sum.default:
            return [self._form(first), _SHARED]
        made = self._form(result)
        if _is_head(node) and not (first in self.forms and self._is_wide(first)):
            return [self._form(first), *(Form(0, x.type.shape) for x in others), made]
        if op.target is aten.reshape.default:
            return [self._form(first), made]
        if op.target in _ON_CLASSES or _is_along_last(op):
            if not self._form(first).tail:
                raise _Unfusable
            return [*map(self._form, node.inputs[:2]), *(Form(0, x.type.shape) for x in others[1:]), made]
        if op.target in _COPIES or (isinstance(op.target, OpOverload) and torch.Tag.pointwise in op.target.tags):
            is_shared = [math.prod(as_planned(x.type.shape[: x.type.ndim - len(made.tail)])) == 1 for x in node.inputs]
            pairs = zip(node.inputs, is_shared, strict=True)
            return [*(Form(0, x.type.shape) if shared else self._form(x) for x, shared in pairs), made]
        raise _Unfusable

    def _add(self, node: ir.Node) -> None:
        if node in self.members:
            return
        if not isinstance(node, ir.Op) or node.random is not None or node.sharding.method or len(node.outputs) != 1:
            raise _Unfusable
        if not node.inputs or (node.signature.target is not aten.reshape.default and formulas_in(node.signature[1:3])):
            raise _Unfusable
        self.members.add(node)
        for value, form in zip([*node.inputs, *node.outputs], self._forms_of(node), strict=True):
            if self.forms.setdefault(value, form) != form:
                raise _Unfusable
        for value in filter(self._is_wide, node.outputs):
            if value in self._graph.outputs:
                raise _Unfusable
            for user in self._users[value]:
                self._add(user)
        for value in () if _is_head(node) else filter(self._is_wide, node.inputs):
            if self._comes_from_a_head(value):
                self._add(self._makers[value])

    def _comes_from_a_head(self, value: ir.Value) -> bool:
        maker = self._makers.get(value)
        if _is_head(maker):
            return True
        wide = (
            (x for x in maker.inputs if x.type.shape[-1:] == value.type.shape[-1:]) if isinstance(maker, ir.Op) else ()
        )
        return any(map(self._comes_from_a_head, wide))

    def fused(self, least_rows: int) -> ir.Op | None:
        operands = self._operands()
        numbers = {x: number for number, x in enumerate([*operands, *(node.outputs[0] for node in self.nodes)])}
        if any(not self.forms[x].leading and self._makers.get(x) in self.members for n in self.nodes for x in n.inputs):
            raise _Unfusable  # it needs a sum over all tokens
        made = (node.outputs[0] for node in self.nodes)
        results = [x for x in made if x in self._graph.outputs or not self.members.issuperset(self._users[x])]
        steps = [(self._for_any_count(node), [numbers[x] for x in node.inputs]) for node in self.nodes]
        forms = [self.forms[x] for x in operands]
        scoring = Scoring(forms, steps, [(numbers[x], self.forms[x]) for x in results], least_rows)
        args: Sequence[object] = scoring, [x.type.requires_grad for x in results], *operands
        return fused_node(head_scores, [*args], results, self._head, self._graph.mesh) if results else None

    def _for_any_count(self, node: ir.Op) -> Signature:
        if node.signature.target is not aten.reshape.default:
            return node.signature
        return node.signature._replace(args=(Hole(0), self.forms[node.outputs[0]].with_tokens(-1)))


def fuse_head_scores(graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    names, makers, users = [], ir.producers(graph.nodes), ir.users(graph.nodes)
    for head in [node for node in graph.nodes if isinstance(node, ir.Op) and _is_head(node)]:
        least, rows = least_chunk_rows(
            as_planned(head.signature), as_planned(head.sharding), graph.mesh, target.hardware
        )
        if rows < _LEAST_CHUNKS * least or makers.get(head.outputs[0]) is not head:
            continue
        try:
            region = _Region(graph, head, makers, users)
            fused = region.fused(least)
        except _Unfusable:
            continue
        if fused:
            after, last = region.descendants(), graph.nodes.index(region.nodes[-1])
            early = [node for node in graph.nodes[:last] if node not in region.members]
            waiting = [node for node in early if node in after]
            graph.nodes[: last + 1] = [*(node for node in early if node not in after), fused, *waiting]
            names.append(head.module or "the model")
            makers, users = ir.producers(graph.nodes), ir.users(graph.nodes)
    return [ir.Outcome(TITLE, True, ", ".join(names))] if names else []
