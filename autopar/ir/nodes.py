"""The sharded graph: the forward pass with every layout and collective in place, the same on every rank.

Types describe whole tensors. A size that changes from call to call is a Formula, in types, layouts and arguments alike.
Each node says what autograd does with it in the backward pass, which meets the nodes in reverse.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autopar.ir.graph import TensorType
from autopar.ir.layout import PARTIAL, Layout, Shape, cuts, gradient_layout, replaced
from autopar.ir.operators import OpSharding, Signature
from autopar.ir.route import Hop, route
from autopar.ir.sizes import as_planned


@dataclass(eq=False)
class Value:
    """A tensor in one layout. A token, which only links two nodes, has no layout."""

    name: str
    type: TensorType
    layout: Layout
    is_weight: bool = False  # a parameter, in the layout that it is computed with

    @staticmethod
    def token() -> Value:
        return Value("token", TensorType((), torch.bool), ())

    @functools.cached_property
    def planned(self) -> tuple[TensorType, Layout]:
        return as_planned((self.type, self.layout))


class Input(NamedTuple):
    """An argument of the graph. Its role is "parameter", "input" or "state", and `name` is the user's for it."""

    value: Value
    role: str
    name: str
    on_host: bool = False  # the example was, so it need not be on a GPU as a whole


@dataclass(eq=False)
class Node:
    """A step of the graph. `module` is the path of the module that it works for."""

    inputs: list[Value]
    outputs: list[Value]
    module: str = ""
    block: int | None = field(default=None, kw_only=True)  # which of the graph's recomputed blocks it is in
    reruns: bool = field(default=False, kw_only=True)  # the search has chosen to run it again for backward

    @property
    def remat_info(self) -> dict[str, Any]:
        """The two fields above, for a node that takes this one's place."""
        return {"block": self.block, "reruns": self.reruns}


@dataclass(eq=False, kw_only=True)
class Op(Node):
    """An operator, of which each rank runs its share."""

    signature: Signature
    sharding: OpSharding
    is_view: bool = False
    is_opaque: bool = False  # it needs real data to run
    is_lazy: bool = False  # it runs only if an output is read
    random: int | None = None  # its serial number, if it draws numbers
    saves: frozenset[int] = frozenset()  # the inputs that autograd keeps; filled in only where a plan frees some
    branch: tuple[int, ...] = ()  # the model's outputs that it leads to, if no gradient reaches it from the loss


class Handling(NamedTuple):
    """What a reshard does besides moving its tensors."""

    of_parameters: bool = False
    regathered: bool = False  # the results are freed after use, and gathered again for backward
    offloaded: bool = False  # the parameters and their gradients rest on the CPU
    may_hold: bool = False  # inside `no_sync`, gradients stay as they arrive
    cast: tuple[torch.dtype, torch.dtype] | None = None  # the dtypes that gradients are summed in, and values sent in
    # The axes along which every rank computes the whole gradient. All but the first put zeros in its place, and then it
    # is summed, so that their weights stay equal to the bit.
    replicas: tuple[int, ...] = ()
    float8: Any = None  # the `Scaling` by which the parameters travel in 8 bits


@dataclass(eq=False, kw_only=True)
class Reshard(Node):
    """Takes each input to its output's layout. Backward takes the gradients the other way."""

    mesh: Shape
    handling: Handling = field(default_factory=Handling)
    flows: bool = True  # a gradient comes back through it
    fresh: frozenset[Value] = frozenset()  # the outputs whose gradients nothing else holds, so they may be overwritten

    @functools.cached_property
    def routes(self) -> tuple[tuple[Hop, ...], tuple[Hop, ...]]:
        """Forward and backward, at the planned sizes. The tensors of a bucket all take hops of the same kinds."""
        (kind, source), (_, target) = self.inputs[0].planned, self.outputs[0].planned
        arriving = replaced(gradient_layout(target), self.handling.replicas, PARTIAL)
        ways = (source, target), (arriving, gradient_layout(source))
        forward, backward = (route(cuts(a, kind.shape, self.mesh), cuts(b, kind.shape, self.mesh)) for a, b in ways)
        return forward, backward


@dataclass(eq=False, kw_only=True)
class Start(Node):
    """Starts a reshard, and gives a token for its Wait. Backward waits here for the gradients' collective."""

    reshard: Reshard


@dataclass(eq=False, kw_only=True)
class Wait(Node):
    """Waits for a reshard's results. Backward starts the gradients' collective here."""

    reshard: Reshard


@dataclass(eq=False)
class WeightGradients(Node):
    """Does nothing forward. Backward computes here the gradients of its inputs, for the Linears that take its token."""


@dataclass(eq=False, kw_only=True)
class Linears(Node):
    """Linears that share an input. Backward gives only the input's gradient, and leaves the weights' for later."""

    biased: list[bool]  # per linear; the inputs are a token, the shared input, and then each weight and bias
    flipped: list[bool]  # per linear: its weight has the input features first


@dataclass(eq=False, kw_only=True)
class AccumulatingLinear(Linears):
    """One linear, with no token. Backward adds to the weight's gradient over the microbatches, now or later."""


@dataclass(eq=False, kw_only=True)
class GatheringLinears(Linears):
    """Linears that gather their input once, in chunks. The inputs are those of each of the `parts` in turn."""

    parts: list[Op]


@dataclass(eq=False, kw_only=True)
class Lazy(Node):
    """An output of the model that `body` computes only if it is read, from copies of the inputs."""

    body: list[Node]


@dataclass(eq=False, kw_only=True)
class Compiled(Node):
    """Runs `body` as one graph of torch.compile."""

    body: list[Node]
    sources: list[list[int]]  # for each output, the positions of the inputs that it is computed from


@dataclass(eq=False, kw_only=True)
class Tiled(Node):
    """Runs `body` on so many tokens at a time, and saves only its inputs. Backward runs each tile again."""

    body: list[Op]
    arguments: list[Value]  # the inputs as the body knows them, since a pass may exchange one for an equal value
    dims: dict[Value, int | None]  # of the tokens, in each value of the body
    length: int


@dataclass(eq=False, kw_only=True)
class Free(Node):
    """Frees what autograd has saved of `values` and within `replay`. Backward runs `replay` to make it again."""

    replay: list[Node]  # some earlier operators, or with `regathers` one reshard
    regathers: bool = False
    offloads: bool = False  # `values` rest on the host meanwhile, and there is no replay
    sources: list[Value]  # what `replay` reads; the inputs are these and `values`
    values: list[Value]
    readers: list[Node]  # those that save one of `values`, and so wait for the replay in backward
    prefetch: Free | None = None  # the gather that backward starts once this one has arrived


class Outcome(NamedTuple):
    """What an optimization has done to a graph, or why it did not apply."""

    name: str
    applied: bool
    detail: str


def merge_outcomes(outcomes: Iterable[Outcome]) -> tuple[Outcome, ...]:
    """One for each optimization, from those of a pipeline's chunks or of a call's several graphs."""
    by_name = collections.defaultdict(list)
    for each in outcomes:
        by_name[each.name].append(each)
    merged = []
    for name, found in by_name.items():
        details = collections.Counter(each.detail for each in found if each.applied)
        done = "; ".join(
            detail if count == 1 else f"{detail} in each of {count} graphs" for detail, count in details.items()
        )
        merged.append(Outcome(name, True, done) if done else found[-1])
    return tuple(merged)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def producers(nodes: Iterable[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in node.outputs}


def users(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    found = collections.defaultdict(list)
    for node in nodes:
        for value in dict.fromkeys(node.inputs):
            found[value].append(node)
    return found


def needed_for(values: Iterable[Value], nodes: Sequence[Node], keep: Callable[[Any], bool] | None = None) -> list[Node]:
    """Those of `nodes` that `values` are computed from, and those to `keep` with all that they need, in order."""
    wanted, found = set(values), []
    for node in reversed(nodes):
        if (keep and keep(node)) or not wanted.isdisjoint(node.outputs):
            found.append(node)
            wanted.update(node.inputs)
    return found[::-1]


def free_values(nodes: Sequence[Node]) -> list[Value]:
    """What `nodes` read and do not make."""
    made = producers(nodes)
    return [*dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)]


def only_slices(node: Node) -> bool:
    """Whether it just takes this rank's part of a tensor that gets no gradient, as it can do on any device."""
    if not isinstance(node, Reshard) or node.handling.of_parameters or node.inputs[0].type.requires_grad:
        return False
    return {hop.kind for hop in node.routes[0]} == {"slice"}
