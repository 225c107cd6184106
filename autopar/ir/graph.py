"""The logical graph: a captured FX graph on whole tensors.

Each node's `meta` holds:

    type      a TensorType, or a tuple of them for an operator whose results are read by `getitem` nodes
    module    the path of the module that ran it
    source    the line of the user's code
    device    where a single result lives, unless it is a view
    random    on an operator that draws numbers: its serial number, from which its seed derives
    region    on an operator inside `torch.utils.checkpoint`: that call's serial number
    by_data   on an operator that needs its operands' values, as when they decide its result's shape
    window    on an attention whose mask is a narrow band: how many positions back and ahead a query sees at most
    role      on a placeholder: "parameter", "input", or "state" for buffers and other tensors that the model holds
    name      on a placeholder: what the user calls it
    stored    on a parameter that is only ever read in a narrower dtype, which `type` then has: its own type
    float8    on a parameter that is only ever read in one float8 form: that Scaling
    symbolic  on a node that depends on sizes that vary: its Template
    sets_requires_grad   on an input that `forward` makes need a gradient
    layout    on a placeholder that arrives as a DTensor: its layout
    tokens    on a placeholder of a packed graph that says where tokens go
    lazy      on an operator of a packed graph that runs only if an output is read

The graph is functional: no node writes to its operands.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from autopar._torch import OpOverload

Role = Literal["parameter", "input", "state"]


class TensorType(NamedTuple):
    """Saved plans hash its `repr`, so its name and its fields must stay as they are."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_floating(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_last_dim(dims: object, ndim: int) -> bool:
    """Whether an operator's argument, one dimension or a list of them, names the last one alone."""
    return dims in (-1, ndim - 1, [-1], [ndim - 1])


def type_of(value: Node) -> TensorType:
    return value.meta["type"]


def module_of(node: Node) -> str:
    return node.meta["module"]


def name_of(placeholder: Node) -> str:
    return placeholder.meta["name"]


def role_of(node: Node) -> Role | None:
    """None unless it is a placeholder."""
    return node.meta.get("role")


def is_parameter(node: Node) -> bool:
    return role_of(node) == "parameter"


def is_lazy(node: Node) -> bool:
    return "lazy" in node.meta


def symbolic_type(node: Node) -> Any:
    """The node's type, with a Formula for each size that changes from call to call."""
    return node.meta["symbolic"].type if "symbolic" in node.meta else node.meta["type"]


def stored_type(placeholder: Node) -> TensorType:
    return placeholder.meta.get("stored") or type_of(placeholder)


def sent_type(value: Node) -> TensorType:
    """As a parameter is gathered."""
    return type_of(value)._replace(dtype=value.meta["float8"].dtype) if "float8" in value.meta else type_of(value)


def has_one_result(node: Node) -> bool:
    return isinstance(node.meta["type"], TensorType)


def result_types(node: Node) -> tuple[TensorType, ...]:
    return (node.meta["type"],) if has_one_result(node) else node.meta["type"]


def needs_gradient(node: Node) -> bool:
    return any(kind.requires_grad for kind in result_types(node))


def is_operator(node: Node) -> bool:
    return node.op == "call_function" and node.target is not operator.getitem


def is_opaque(node: Node) -> bool:
    """Whether the operator needs real data to run: the user's own function, or one whose shape depends on data."""
    return hasattr(node.target, "constants") or "by_data" in node.meta


def producer(value: Node) -> tuple[Node, int]:
    """The placeholder or operator that makes `value`, and which of its results that is."""
    if value.target is operator.getitem:
        return value.args  # type: ignore[return-value]
    return value, 0


def operands(node: Node) -> list[Node]:
    """The tensor arguments in order, repeats included."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs) if node.kwargs else node.args, found.append)
    return found


def outputs_of(graph: Graph) -> list[Node]:
    return operands(graph.output_node())


def ancestors(values: Iterable[Node], within: Callable[[Node], bool] | None = None) -> set[Node]:
    """`values` and all that they are computed from, by way of nodes that are `within` some part of the graph."""
    seen: set[Node] = set()
    stack = list(values)
    while stack:
        node = stack.pop()
        if node not in seen and (within is None or within(node)):
            seen.add(node)
            stack.extend(node.all_input_nodes)
    return seen


def _stops_gradients(target: object) -> bool:
    """`detach`, and operators such as `zeros_like` that take only a shape from their operand."""
    name = target.overloadpacket.__name__ if isinstance(target, OpOverload) and target.namespace == "aten" else ""
    return (
        getattr(target, "stops_gradients", False)
        or name == "detach"
        or name.endswith("_like")
        or name.startswith("new_")
    )


def add_call(graph: Graph, target: Any, args: Sequence[Any], kwargs: Any) -> Node:
    """As `Graph.call_function`, without its slow search of the arguments for symbols and of the name for capitals."""
    node = graph.create_node("call_function", target, name=target.__name__ if target.__name__.islower() else None)
    node.args = tuple(args)
    if kwargs:
        node.kwargs = kwargs
    return node


def emit(
    graph: Graph, target: Any, args: Sequence[Any], kwargs: dict[str, Any], types: Any, meta: dict[str, Any]
) -> Node:
    """Add an operator with results of these shapes and dtypes. Its operands say whether they need gradients."""
    node = add_call(graph, target, args, kwargs)
    node.meta = dict(meta)
    set_types(node, types)
    return node


def set_types(node: Node, types: Any) -> None:
    flows = not _stops_gradients(node.target) and any(type_of(x).requires_grad for x in operands(node))

    def typed(like: Any) -> TensorType:
        return TensorType(tuple(like.shape), like.dtype, flows and is_differentiable(like.dtype))

    node.meta["type"] = typed(types) if hasattr(types, "shape") else tuple(map(typed, types))


def emit_result(node: Node, index: int) -> Node:
    value = node.graph.call_function(operator.getitem, (node, index))
    value.meta = {key: node.meta[key] for key in ("module", "source")} | {"type": node.meta["type"][index]}
    return value


def named(function: Callable[..., Any], name: str, **attributes: object) -> Callable[..., Any]:
    """Name a closure, so that it reads well as a node's target."""
    function.__name__ = function.__qualname__ = name
    function.__module__ = "autopar"
    vars(function).update(attributes)
    return function


def operator_name(node: Node) -> str:
    target: Any = node.target
    return target.overloadpacket.__name__ if isinstance(target, OpOverload) else target.__name__


def fingerprint(graph: Graph) -> str:
    """A digest that is equal for equal graphs, also in other processes and on other devices."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    digest = hashlib.sha256()
    for node in graph.nodes:
        target = getattr(node.target, "__name__", node.op), getattr(node.target, "constants", None)
        kwargs = {key: value for key, value in node.kwargs.items() if key != "device"}
        arguments = map_arg((node.args, kwargs), lambda x: f"%{position[x]}")
        digest.update(repr((target, arguments, node.meta.get("type"), node.meta.get("layout"))).encode())
    return digest.hexdigest()


def call_key(node: Node) -> Hashable:
    """Equal for nodes that make the same call on the same types."""

    def frozen(x: object) -> Any:
        if isinstance(x, Node):
            return x.meta["type"]
        if isinstance(x, list | tuple):
            return (*map(frozen, x),)
        return x if type(x) is int else repr(x) if isinstance(x, dict | slice | float) else (type(x), x)

    return node.target, frozen(node.args), frozen([*node.kwargs.items()]), node.meta["type"]
