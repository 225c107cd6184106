"""A part of a rank's graph that runs through torch.compile, with its collectives.

Its code is compiled for fixed sizes at first. A size that then turns out to change becomes a symbol, so one more
compilation serves all later lengths. That covers the sizes of the inputs and the integers in the operators' calls.
"""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from autopar import _torch
from autopar.errors import AutoparError
from autopar.ir.sizes import Formula, PerShape, map_nest
from autopar.runtime.comm.collectives import Communicator
from autopar.runtime.kernels import depthwise, fused
from autopar.runtime.nodes.local_call import LocalCall
from autopar.runtime.nodes.reshard import Move
from autopar.runtime.nodes.traced import RegionCollectives, TracedNetwork, TracedTransfer
from autopar.runtime.step import Step

Graph = Callable[..., Sequence[Tensor]]
# This reordering would move the work that hides a collective out from between its start and its finish.
_OPTIONS: dict[str, object] = {"reorder_for_peak_memory": False}
# Inductor fuses these better when they are spelt out.
_SPELT_OUT: dict[Any, Any] = {
    depthwise.depthwise: depthwise.plain_depthwise,
    fused.rms_norm: fused.plain_rms_norm,
    fused.rotate: fused.plain_rotate,
}


class _Count(int):
    """A number of packed tokens. It is sure to change, so it is a symbol from the first compilation on."""

    name = ""


def _with_counts(shape: Sequence[int], whole: Sequence[Any]) -> tuple[int, ...]:
    """A rank's shape, with a _Count wherever the `whole` shape counts tokens."""
    marked = [*shape]
    for dim, size in enumerate(whole):
        if isinstance(size, Formula) and size.counts_tokens:
            marked[dim] = count = _Count(shape[dim])
            count.name = size.source
    return tuple(marked)


def _map_sizes(nest: Any, function: Callable[[int], Any]) -> Any:
    """Replace each integer that could be a symbol, and keep its sign. torch always takes 0 and 1 as fixed."""
    return map_nest(nest, int, lambda n: n if abs(n) < 2 else function(n) if n > 0 else -function(-n))


def _with_sizes(nest: Any, sizes: Iterable[Any]) -> Any:
    remaining = iter(sizes)
    return _map_sizes(nest, lambda _: next(remaining))


def _traced(call: Any) -> LocalCall | Move:
    """From a region's outline: an operator's target, arguments and keywords, or a reshard's two transfers."""
    if len(call) == 3:
        return LocalCall(*call)
    forward, backward = (cast(Any, TracedTransfer(*way)) for way in call)
    return Move(forward, backward, ())


class _Code:
    """Compiled code for an `outline`: the inputs' shapes, and what each node of the region calls.

    `pattern` goes through the outline's sizes, with the number for a fixed one, and a name for a symbol.
    """

    def __init__(self, graph: Graph, network: Communicator, outline: Any, pattern: Sequence[int | str]) -> None:
        names = [*dict.fromkeys(size for size in pattern if isinstance(size, str))]
        shapes = _with_sizes(outline[0], pattern)
        self._symbolic = [(n, d) for n, shape in enumerate(shapes) for d, size in enumerate(shape) if size in names]

        @torch.compiler.allow_in_graph
        def body(handle: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
            symbols, inputs = {name: x.shape[0] for name, x in zip(names, tensors, strict=False)}, tensors[len(names) :]
            for number, dim in self._symbolic:
                _torch.check(inputs[number].shape[dim] == symbols[shapes[number][dim]])
            calls = _with_sizes(outline, (symbols.get(size, size) for size in pattern))[1]  # type: ignore[arg-type]
            return graph(Step(TracedNetwork(network, handle), bindings=[*map(_traced, calls)]), *inputs)

        def region(*inputs: Tensor) -> Sequence[Tensor]:
            return body(*inputs)

        # Each gets code of its own, since Dynamo limits how often one piece of code is compiled.
        own = types.FunctionType(region.__code__.replace(), region.__globals__, closure=region.__closure__)
        self._compiled = _torch.compile_whole(own, _OPTIONS)

    def __call__(self, handle: Tensor, symbols: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        for number, dim in self._symbolic:
            _torch.mark_dynamic(inputs[number], dim)
        return self._compiled(handle, *symbols, *inputs)


class CodeCache:
    """The compiled code of all of a model's graphs. Regions that do the same on this rank share it."""

    def __init__(self) -> None:
        self._patterns: dict[object, tuple[int | str, ...]] = {}
        self._codes: dict[object, _Code] = {}

    def find(self, region: Region, network: Communicator, outline: Any) -> tuple[_Code, list[Tensor]]:
        """The code, and for each of its symbols an empty tensor of that length."""
        sizes: list[int] = []
        key = region.wiring, network.mesh, repr(_map_sizes(outline, lambda size: sizes.append(size) or 2))  # type: ignore[func-returns-value]
        # Sizes that have been equal in all of this module's calls share a symbol.
        symbols: dict[tuple[int | str, int], str] = {}
        first = [getattr(size, "name", size) for size in sizes]
        pairs = zip(self._patterns.get((region.label, key), first), map(int, sizes), strict=True)
        pattern = tuple(new if old == new else symbols.setdefault((old, new), f"s{len(symbols)}") for old, new in pairs)
        self._patterns[region.label, key] = pattern
        if (key, pattern) not in self._codes:
            self._codes[key, pattern] = _Code(region.graph, network, outline, pattern)
        return self._codes[key, pattern], [_torch.mark_dynamic(torch.empty(size, 0), 0) for _, size in symbols]


def _drop_unreached(
    node: torch.autograd.graph.Node,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    sources: Sequence[Collection[int]],
) -> None:
    """A compiled backward gives zeros to an input whose outputs get no gradient, and weight decay would act on them."""
    slots = [x.output_nr if x.grad_fn is node else None for x in outputs]
    edges = [get_gradient_edge(x)[:2] if x.requires_grad else None for x in inputs]
    following = node.next_functions

    def hook(grads: Sequence[Tensor | None], arrived: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        live = (each for each, at in zip(sources, slots, strict=True) if at is None or arrived[at] is not None)
        unreached = set(edges) - {edges[number] for each in live for number in each}
        return tuple(None if edge in unreached else grad for edge, grad in zip(following, grads, strict=True))

    node.register_hook(hook)


def _refuse_second_derivatives(grads: Any) -> None:
    if torch.is_grad_enabled():
        raise AutoparError(
            "torch.compile cannot differentiate its backward pass, as create_graph=True asks. Take the gradient inside "
            "the model's forward, where it is compiled too, or pass compile=False."
        )


class Region:
    """A node of a rank's graph. `label` names the module that its collectives work for.

    `graph` finds the call or the move of each of its nodes by position in `bindings`. `wiring` is equal for regions
    whose nodes are connected alike. `sources` holds, for each output, the positions of the inputs that it depends on.
    `shapes` has the inputs' symbolic shapes, and those of the moves' tensors by position.
    """

    def __init__(
        self,
        graph: Graph,
        bindings: Sequence[Any],
        wiring: Any,
        label: str,
        sources: Any,
        shapes: Any,
        cache: CodeCache,
    ) -> None:
        self.graph, self.wiring, self.label = graph, wiring, label
        self._bindings, self._sources, self._cache = bindings, sources, cache
        self._input_shapes, self._moved_shapes = shapes
        self._fixed: dict[Region, Any] = {}  # stands in for the step's sizes, in a graph that serves one shape
        self.__name__, self.__module__ = "region", "autopar"

    def _bound(self, step: Step) -> list[Any]:
        return [step.lookup(each) if isinstance(each, PerShape) else each for each in self._bindings]

    def _prepare(self, step: Step, inputs: Sequence[Tensor]) -> tuple[_Code, list[Tensor], RegionCollectives] | None:
        """None where an operator has to run on whole tensors at these sizes, which holds for all ranks or none."""
        network = step.network
        calls: list[Any] = []
        transfers: list[Any] = []
        for position, each in enumerate(self._bound(step)):
            if isinstance(each, Move):
                whole, ways = self._moved_shapes[position], (each.forward, each.backward)
                shapes = [_with_counts(way.legs(network)[-1].shape, whole) if way.hops else None for way in ways]
                calls.append((*enumerate(shapes, len(transfers)),))
                transfers += [each.forward, each.backward]
            elif isinstance(each, LocalCall):
                calls.append((_SPELT_OUT.get(each.target, each.target), each.args, each.kwargs))
            else:
                return None
        outline = [*map(_with_counts, (x.shape for x in inputs), self._input_shapes)], calls
        return *self._cache.find(self, network, outline), RegionCollectives(network, self.label, transfers)

    def __call__(self, step: Step, *inputs: Tensor) -> Sequence[Tensor]:
        """torch.compile refuses to run under a dispatch mode, and a recomputation must do as the first run did."""
        if _torch.is_transforming():
            return self.graph(dataclasses.replace(step, bindings=self._bound(step)), *inputs)
        known = self._fixed if step.sizes is None else step.sizes
        hidden = _torch.count_dispatch_modes() and not step.watched
        with _torch.no_dispatch_modes() if hidden else contextlib.nullcontext():
            if not step.watched and self not in known:
                known[self] = self._prepare(step, inputs)
            if step.watched or known[self] is None:
                return self.graph(dataclasses.replace(step, bindings=self._bound(step)), *inputs)
            code, symbols, site = known[self]
            outputs = code(site.handle, symbols, inputs)
            if node := _torch.compiled_backward(outputs, inputs):
                node.metadata["site"] = site  # backward may outlive the graph
                node.register_prehook(_refuse_second_derivatives)
                _drop_unreached(node, inputs, outputs, self._sources)
        return outputs
