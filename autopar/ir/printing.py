"""The sharded graph as text. A line gives a node's results, each with its whole shape and its layout.

%2: f32[<s0>, 8] P = linear(%1, %0)
%3: f32[<s0>, 8] R = reshard %2 (all_reduce)
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from autopar.ir import nodes as ir
from autopar.ir.layout import Placement, Split
from autopar.ir.route import hop_kinds
from autopar.ir.sizes import map_nest


def _placement(placement: Placement) -> str:
    if not isinstance(placement, Split):
        return placement
    blocks = "" if placement.outer == 1 else f" in {placement.outer} blocks"
    return f"S({placement.dim}{blocks}{'' if placement.inner == 1 else f' by {placement.inner}'})"


class _Printer:
    """Numbers the values in the order that they are made."""

    def __init__(self, inputs: Iterable[ir.Input]) -> None:
        self._names, self._numbers = {each.value: f"%{each.name}" for each in inputs}, itertools.count()

    def names(self, values: Iterable[ir.Value]) -> str:
        return ", ".join(self._names.get(x) or self._names.setdefault(x, f"%{next(self._numbers)}") for x in values)

    def typed(self, value: ir.Value) -> str:
        dtype = str(value.type.dtype).removeprefix("torch.").replace("float", "f").replace("int", "i")
        layout = " ".join(map(_placement, value.layout))
        return self.names([value]) + (f": {dtype}{[*value.type.shape]} {layout}" if layout else "")

    def lines(self, nodes: Iterable[ir.Node], indent: str = "") -> Iterator[str]:
        for node in nodes:
            results = ", ".join(map(self.typed, node.outputs))
            yield f"{indent}{results}{' = ' if results else ''}{self._action(node)}"
            yield from self.lines(getattr(node, "body", ()), indent + "    ")

    def _action(self, node: ir.Node) -> str:
        inputs = self.names(node.inputs)
        match node:
            case ir.Op(signature=signature, sharding=sharding):
                args, kwargs = map_nest(signature.arguments(node.inputs), ir.Value, lambda x: self.names([x]))
                arguments = ", ".join([*map(str, args), *(f"{key}={x}" for key, x in kwargs.items())])
                how = sharding.method and f" {'in' if sharding.fusion else 'by'} {sharding.method}"
                return f"{signature.target.__name__.split('.')[0]}({arguments.replace(chr(39), '')}){how}"
            case ir.Reshard() | ir.Start():
                reshard = node.reshard if isinstance(node, ir.Start) else node
                forward, backward = (", ".join(hop_kinds(hops)) for hops in reshard.routes)
                ways = "; ".join(filter(None, (forward, backward and f"backward {backward}" if reshard.flows else "")))
                return f"{type(node).__name__.lower()} {inputs}{ways and f' ({ways})'}"
            case ir.Free(regathers=True):
                return f"free, and in backward gather again {self.names(node.values)}"
            case ir.Free(offloads=True):
                return f"offload, and in backward bring back {self.names(node.values)}"
            case ir.Tiled():
                return f"in tiles of {node.length} tokens {inputs}"
            case ir.Free():
                again = (x for each in node.replay for x in each.outputs if x.layout)
                return f"free, and in backward recompute {self.names(again)}"
            case ir.WeightGradients():
                return f"weight_gradients {inputs}"
        return f"{type(node).__name__.lower()} {inputs}"


def render(inputs: Sequence[ir.Input], nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> str:
    printer = _Printer(inputs)
    heads = [f"{each.role} {printer.typed(each.value)}" for each in inputs]
    text = "\n".join([*heads, *printer.lines(nodes), f"return {printer.names(outputs)}"])
    symbols: dict[str, str] = {}  # torch numbers them by a hash
    return re.sub(r"\bs\d+\b(?=[^<>\n]*>)", lambda found: symbols.setdefault(found[0], f"s{len(symbols)}"), text)
