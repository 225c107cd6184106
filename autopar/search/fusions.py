"""Fused operators, which the search may choose in place of the graph's own.

Each operator that one would replace gets a second set of shardings, marked with its name and priced as its part. The
marked ones go together: the operators take them all or none, with no reshard in between. So the choice of a fused
operator is exact, and is made together with the layouts that allow it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.fx import Node

from autopar.cost.hardware import Hardware
from autopar.ir.graph import is_parameter, operands, type_of
from autopar.ir.layout import PARTIAL, Shape, local_shape
from autopar.ir.operators import OpSharding, Signature
from autopar.rules.algorithm import Algorithm, Prices, Saved, Site
from autopar.runtime.kernels import head, vocabulary
from autopar.search.exits import Exit
from autopar.search.propagate import Analysis

aten = torch.ops.aten
HEAD_LOSS, TIED_EMBEDDING = "head_loss", "tied_embedding"
# A chunk's products take at least as long as this many operators and collectives, so the price leaves those out.
_OPERATORS, _COLLECTIVES = 200, 10


def linear_operands(op: Signature) -> tuple[int, int, int | None] | None:
    """The numbers of the input, weight and bias of a plain linear whose input needs a gradient."""
    if op.kwargs or op.target not in (aten.linear.default, aten.addmm.default):
        return None
    x, weight, bias = (1, 2, 0) if op.target is aten.addmm.default else (0, 1, 2 if len(op.operands) > 2 else None)
    kind = op.operands[x]
    plain = kind.ndim > 1 and op.operands[weight].ndim == 2 and (bias is None or op.operands[bias].ndim == 1)
    return (x, weight, bias) if plain and kind.dtype.is_floating_point and kind.requires_grad else None


def least_chunk_rows(linear: Signature, sharding: OpSharding, mesh: Shape, hardware: Hardware) -> tuple[int, int]:
    """The fewest rows in a chunk of logits, and a rank's rows.

    A chunk has at least as many rows as the head has inputs, so it is as large as the head, whose copy and gradient
    are alive beside it.
    """
    (kind,), width = linear.results, linear.operands[linear.target is aten.addmm.default].shape[-1]
    *rows, classes = local_shape(sharding.results[0], kind.shape, mesh, tuple(size - 1 for size in mesh))
    seconds = _OPERATORS * hardware.op_seconds + _COLLECTIVES * hardware.inside.latency
    least = max(width, 128, math.ceil(seconds * hardware.rate(kind.dtype.itemsize) / max(6 * classes * width, 1)))
    return least, math.prod(rows)


def chunk_rows(linear: Signature, sharding: OpSharding, mesh: Shape, hardware: Hardware) -> tuple[int, float]:
    """The fewest rows in a chunk of a `head_loss`, and a rank's rows as a multiple of the fewest that are worth it.

    That pays from four chunks on, or eight for a 16-bit head, whose gradient is held in fp32. A frozen head has no
    copy and no gradient, so a single chunk pays.
    """
    least, rows = least_chunk_rows(linear, sharding, mesh, hardware)
    if not linear.operands[1 + (linear.target is aten.addmm.default)].requires_grad:
        return least, rows
    return least, rows / least / (4 if linear.results[0].dtype.itemsize >= 4 else 8)


class _Part(Algorithm):
    """An operator as a part of a fused one, in which it takes a share of its own time and saves nothing."""

    def __init__(self, name: str, share: float = 0) -> None:
        self.name, self._share = name, share

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        yield plain._replace(fusion=self.name)

    def seconds(self, plain: float, *rest: object) -> float:
        return self._share * plain

    def saved(self, plain: Saved) -> Saved:
        return Saved()

    def scratch(self, sizes: Sequence[int]) -> int:
        return 0


class _ChunkedHead(Algorithm):
    """The linear of a `head_loss`. It keeps its input's and weight's gradients where it would keep those tensors."""

    name = HEAD_LOSS

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        whole_rows = PARTIAL not in plain.results[0] and not plain.algorithm
        if whole_rows and chunk_rows(site.signature, plain, site.mesh, self._hardware)[1] >= 1:
            yield plain._replace(fusion=self.name)

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        """Each chunk adds to the weight's gradient, and the weight is copied for logits that may be read later."""
        plain *= 4 / 3 if head.computes_logits_twice(site.signature.results[0].dtype) else 1
        weight = sizes[number := 1 + (site.signature.target is aten.addmm.default)]
        if not site.signature.operands[number].requires_grad:
            return plain + min(sizes[-1] // weight, head.MAX_CHUNKS) * weight / self._hardware.memory_bandwidth
        return plain + (min(sizes[-1] / weight, head.MAX_CHUNKS) + 2) * weight / self._hardware.memory_bandwidth

    def scratch(self, sizes: Sequence[int]) -> int:
        return sum(sizes[:-1]) + max(*sizes[:-1], sizes[-1] // head.MAX_CHUNKS)


class _TiedLookup(Algorithm):
    """An embedding that adds its rows into the gradient of the table's later readers, and fills none of its own."""

    name = TIED_EMBEDDING

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        yield plain._replace(fusion=self.name)

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        return plain - sizes[0] / time_model.hardware.memory_bandwidth

    def scratch(self, sizes: Sequence[int]) -> int:
        return sizes[-1]


class Fusions(dict[Node, Algorithm]):
    """Maps each operator that a fused one could replace to its part in it."""

    def __init__(self, analysis: Analysis, exits: Sequence[Exit], hardware: Hardware, pipelined: bool) -> None:
        self._analysis, self._exits, self._hardware, self._pipelined = analysis, exits, hardware, pipelined
        self._within: set[Node] = set()
        self.unfused = {HEAD_LOSS: "the model has no cross-entropy", TIED_EMBEDDING: "no embedding's table is shared"}
        for node in analysis.operators:
            if node.target is vocabulary.cross_entropy:
                self.unfused[HEAD_LOSS] = self._offer_head(node)
            elif node.target is aten.embedding.default and len(operands(node)[0].users) > 1:
                self.unfused[TIED_EMBEDDING] = self._offer_tie(node)

    def _offer_head(self, loss: Node) -> str:
        """Returns the reason to give if it is not fused in the end."""
        chain, output = [loss, operands(loss)[0]], self._analysis.graph.output_node()
        while chain[-1].target is aten.reshape.default:
            chain.append(operands(chain[-1])[0])
        linear, logits = chain[-1], type_of(chain[1])
        numbers = linear in self._analysis.signatures and linear_operands(self._analysis.signatures[linear])
        weights = [operands(linear)[number] for number in numbers[1:] if number is not None] if numbers else []
        if not numbers or not all(map(is_parameter, weights)):
            return "the loss does not read a linear layer's result directly, or that layer's input has no gradient"
        if logits.shape[1:] != type_of(linear).shape[-1:]:
            return "the classes are not the last of two dimensions"
        terms = next(iter(loss.users)) if _is_weighed(loss) else loss
        if [(user.target, user.kwargs) for user in terms.users] != [(aten.sum.default, {})]:
            return "the rows' losses are used for more than their sum or mean, with or without a factor for each"
        if any(user not in (*chain, output) for x in chain[1:] for user in x.users):
            return "another operator reads the logits"
        leaving = {at for at, x in enumerate(operands(output)) if x in chain}
        if leaving and self._pipelined:
            return "a pipeline returns its logits; train_step does not"
        if leaving - {at for at, exit in enumerate(self._exits) if exit.lazy}:
            return 'the logits are returned at once; outputs="auto" makes them only if they are read'
        self._within.update([*chain, terms])
        self |= dict.fromkeys([*chain, terms, *terms.users], _Part(HEAD_LOSS))
        # The loss takes its exponentials once, and not again in backward.
        self |= {loss: _Part(HEAD_LOSS, share=2 / 3), linear: _ChunkedHead(self._hardware)}
        return "a rank's logits are too few to be worth chunks, or the head's input features are split"

    def _offer_tie(self, lookup: Node) -> str:
        table = operands(lookup)[0]
        if not is_parameter(table) or not type_of(lookup).requires_grad:
            return "the shared table is not a trained parameter"
        if type_of(lookup).dtype.itemsize < 4:
            return "a 16-bit gradient would be rounded at every row"
        if any(lookup.args[3:]) or not gets_fresh_gradients(self._analysis, table):
            return "the table's gradient is scaled by frequency, or does not come from products alone"
        if self._pipelined:
            return "a pipeline computes the table's gradients on different stages"
        if max(table.users) is lookup:
            return self.unfused[TIED_EMBEDDING]
        self[lookup] = _TiedLookup()
        return "the lookup and the head use the table in different layouts"

    def needs_in_place(self, node: Node, value: Node) -> bool:
        """Whether `node`, if fused, must use `value` with no reshard: it is within the fused operator, or its table."""
        return value is operands(node)[0] if self[node].name == TIED_EMBEDDING else value in self._within

    def growth_that_pays(self, chosen: Mapping[str, OpSharding], mesh: Shape) -> dict[Node, float]:
        """For each head with too few rows to fuse, how many times as many it would need."""
        heads = [node for node, part in self.items() if isinstance(part, _ChunkedHead)]
        shares = {x: chunk_rows(self._analysis.signatures[x], chosen[x.name], mesh, self._hardware)[1] for x in heads}
        return {node: 1 / share for node, share in shares.items() if 0 < share < 1}


def _is_weighed(loss: Node) -> bool:
    """Whether its one reader multiplies each row by a number that needs no gradient."""
    user, *others = loss.users
    if others or user.target is not aten.mul.Tensor or len(operands(user)) != 2 or user.args[0] is not loss:
        return False
    factors, own = type_of(operands(user)[1]), type_of(loss)
    return factors.shape == own.shape and not factors.requires_grad and type_of(user).dtype == own.dtype


def gets_fresh_gradients(analysis: Analysis, parameter: Node) -> bool:
    """Whether every reader computes a new tensor for its gradient, and does not pass its own along."""

    def multiplies(reader: Node) -> bool:
        if analysis.kind(reader) not in ("matmul", "table") or "function" in vars(reader.target):
            return False
        return all(operands(reader)[number] is not parameter for number in analysis.readings[reader][0].addends)

    return all(map(multiplies, parameter.users))
