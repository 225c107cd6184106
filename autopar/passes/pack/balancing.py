"""Works out when another rank, which has a batch and a graph of its own, would give a token the same values.

That takes the same operators on the attended tokens, and the same values in all else that those read.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from torch.fx import Graph, Node

from autopar.ir.graph import (
    ancestors,
    is_opaque,
    module_of,
    name_of,
    operator_name,
    result_types,
    symbolic_type,
)
from autopar.ir.rounding import is_users
from autopar.ir.sizes import Formula, formulas_in, map_nest
from autopar.ir.tokens import Packing
from autopar.runtime.kernels.packed import move_tokens
from autopar.runtime.kernels.packed_attention import packed_attention

_MOST_EXCHANGES = 16  # besides one for each attention, as for a router's balance loss


class Unbalanceable(Exception):
    """The message says why, for the plan."""


def _arguments(node: Node) -> object:
    """Those that decide its result. An attention that needs the leaves of its mask stays on its rank."""
    args, kwargs = node.meta["symbolic"][:2] if "symbolic" in node.meta else (node.args, node.kwargs)
    if node.target is packed_attention:
        return *args[:3], *args[4:7]
    if node.target is move_tokens and not args[3]:
        return args[1:]
    return args, {key: value for key, value in kwargs.items() if key != "device"}


def _reads(node: Node) -> list[Node]:
    found: list[Node] = []
    map_nest(_arguments(node), Node, found.append)
    return found


class BalancePremises:
    """What must be equal on all ranks: the `digest`, the values of the `formulas`, and the `sources` by position."""

    def __init__(self, graph: Graph, packing: Packing) -> None:
        """`graph` is the packed one. Raises Unbalanceable."""
        counts = packing.count_names
        moves = graph.find_nodes(op="call_function", target=move_tokens)
        if len(moves) > _MOST_EXCHANGES + len(graph.find_nodes(op="call_function", target=packed_attention)):
            raise Unbalanceable("too many values pass between the packed tokens and dense tensors")
        sized = (x for x in graph.nodes if "symbolic" in x.meta)
        moving = {*moves, *(x for x in sized if any(y.source == counts[-1] for y in formulas_in(symbolic_type(x))))}
        fixed = ancestors(x for node in moving for x in _reads(node) if x not in moving)
        nodes = [node for node in graph.nodes if node in moving or node in fixed]
        for node in nodes:
            if is_opaque(node) or is_users(node.target) or (node in fixed and "random" in node.meta):
                where = module_of(node) or "the model"
                raise Unbalanceable(f"{operator_name(node)} in {where} may do something else on another rank")
        self.formulas = [x for x in formulas_in([*map(_arguments, nodes)]) if x.source != counts[-1]]
        self.sources = [at for at, x in enumerate(graph.find_nodes(op="placeholder")) if x in fixed]
        masks = [(x.causal, x.scale, x.spelt_out) for x in packing.masks]
        self.digest = hashlib.sha256(repr((_described(nodes), masks)).encode()).digest()[:16]


def _described(nodes: Sequence[Node]) -> list[object]:
    """Without the sizes of the batch."""
    numbers = {node: f"%{number}" for number, node in enumerate(nodes)}

    def describe(node: Node) -> object:
        kinds = [(x.dtype, x.requires_grad) for x in result_types(node)]
        if node.op == "placeholder":
            return name_of(node), result_types(node)
        arguments = map_nest(_arguments(node), Node | Formula, lambda x: numbers.get(x, "?"))
        features = map_nest(symbolic_type(node), Formula, lambda _: "?") if node.target is move_tokens else None
        return node.target.__name__, arguments, kinds, features  # type: ignore[union-attr]

    return [*map(describe, nodes)]
