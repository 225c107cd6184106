"""Traces one of a model's equal blocks, and copies its nodes for the others.

A block's call becomes a `Template` if it has done nothing but add nodes to the graph. It then serves any equal
block (see `equal_blocks.py`) that gets arguments of the same types in the same modes. The graph is as if all had run.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg

from autopar import _torch
from autopar.capture.aliases import Slot
from autopar.capture.arguments.structure import Flattener, unflatten
from autopar.capture.builder import MAX_OPERATORS, SLOT
from autopar.capture.call_log import LoggedCall
from autopar.capture.python_state.equal_blocks import Dependencies
from autopar.capture.python_state.watching import Watcher
from autopar.capture.tracer import Tracer
from autopar.ir.graph import add_call, type_of
from autopar.ir.sizes import map_nest
from autopar.util.scopes import temporarily

_LEAST_BLOCKS = 3
_MOST_ATTEMPTS = 6  # at a template, for each class of block


def repeated_blocks(model: nn.Module) -> set[int]:
    """The ids of the modules that stand in a list with others of their class."""
    found = set()
    for parent in model.modules():
        members = [x for name, x in parent.named_children() if name.isdecimal() and any(True for _ in x.children())]
        counts = collections.Counter(map(type, members))
        found |= {id(x) for x in members if counts[type(x)] >= _LEAST_BLOCKS}
    return found


class Arguments(NamedTuple):
    """Of one call of a block. Two calls with equal keys can differ only in their tensors' values."""

    key: Any
    slots: list[Slot]
    tensors: list[Tensor]
    objects: list[Any]  # lists, dicts and records
    passed_along: list[Any]


class BlockTrace(NamedTuple):
    """What one call has added to the graph, and what it has returned."""

    arguments: Arguments
    dependencies: Dependencies
    inputs: list[Node]  # of the arguments
    sources: list[Node]  # the placeholders that it has met
    steps: list[tuple[Node, Any, Any, dict[str, Any]]]  # each node, with its arguments, keywords and meta
    assertions: list[Node]
    draws: range  # the serial numbers of its random operators
    region: int | None  # the checkpoint around the whole call
    calls: list[LoggedCall]
    returned: list[Slot]  # those that the results have in `calls`
    build: Callable[[list[Tensor]], object]  # the return value, from its tensors
    results: list[tuple[Slot, int | Callable[[], Tensor]]]  # each with its number among the arguments, or its maker


class Repeater:
    """Stands between a capture's code and the calls of its repeated blocks."""

    def __init__(self, tracer: Tracer, watcher: Watcher) -> None:
        self._tracer, self._watcher = tracer, watcher
        self._templates: dict[type, list[BlockTrace]] = collections.defaultdict(list)
        self._attempts: collections.Counter[type] = collections.Counter()
        self._is_within_block = False

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        trace = sys.gettrace()
        sys.settrace(None)
        try:
            with self._watcher.recording(), _torch.real_tensors():
                yield
        finally:
            sys.settrace(trace)

    def call(self, block: nn.Module, run: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        if self._is_within_block or self._tracer.inside_function is not None:
            return run(*args, **kwargs)
        modes = self._modes()
        with self._unseen():
            templates, may_record = self._templates[type(block)], self._attempts[type(block)] < _MOST_ATTEMPTS
            arguments = self._arguments(args, kwargs, modes) if templates or may_record else None
            for template in reversed(templates) if arguments else ():
                if arguments and (copied := self._copy(template, block, arguments)):
                    return copied[0]
        with temporarily(self, "_is_within_block", True):
            if not arguments or not may_record:
                return run(*args, **kwargs)
            self._attempts[type(block)] += 1
            with self._unseen():
                dependencies = Dependencies(self._watcher.recorder, block, arguments.passed_along)
                finish = self._begin_template(arguments, dependencies)
            with self._watcher.observing(dependencies):
                result, modes = run(*args, **kwargs), self._modes()
                with self._unseen():
                    templates += filter(None, [finish(result, self._arguments(args, kwargs, modes))])
        return result

    def _modes(self) -> tuple[Any, ...]:
        autocast = [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")]
        is_checkpointed = bool(self._tracer.region or _torch.checkpoint_region())
        grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return grad, autocast, is_checkpointed, torch.get_default_dtype(), _torch.active_modes()

    def _is_plain(self, x: Tensor) -> bool:
        """Whether its node and its type are all there is to it."""
        tracer = self._tracer
        if not tracer.is_traced(x) or id(x) in tracer.sparse or not _torch.is_bare_fake(x, but=SLOT):
            return False
        return tracer.slot(x).version == tracer.slot(x).root.version

    def _arguments(self, args: Sequence[object], kwargs: Mapping[str, object], modes: object) -> Arguments | None:
        known = self._watcher.recorder.numbers
        spec = (flattener := Flattener(opaque=known)).flatten((args, tuple(kwargs.items())))
        if not all(map(self._is_plain, flattener.tensors)) or any(id(x) not in known for x in flattener.passed_along):
            return None
        slots = [*map(self._tracer.slot, flattener.tensors)]
        kinds = [
            (x.shape, x.stride(), x.storage_offset(), x.device, type_of(slot.node)[1:], isinstance(x, nn.Parameter))
            for x, slot in zip(flattener.tensors, slots, strict=True)
        ]
        key = spec, repr((kinds, flattener.numbers)), modes
        return Arguments(key, slots, flattener.tensors, flattener.objects, flattener.passed_along)

    def _is_as_given(self, placeholder: Node) -> bool:
        return self._tracer.slot(self._tracer.sources[placeholder]).node is placeholder

    def _begin_template(self, arguments: Arguments, dependencies: Dependencies) -> Callable[..., BlockTrace | None]:
        """The result takes the call's return value, and its arguments as they are afterwards."""
        tracer, watcher = self._tracer, self._watcher

        def other_effects() -> Any:
            return (
                len(tracer.guards),
                len(tracer.sources),
                len(tracer.sparse),
                tracer.holds_objects,
                len(tracer.effects),
            )

        before, inputs = other_effects(), [slot.node for slot in arguments.slots]
        last = next(iter(reversed(tracer.graph.nodes)))  # in older versions, `reversed` gives no iterator
        num_assertions, first_draw = len(tracer.assertions), tracer.num_random
        region, num_calls = tracer.location().get("region"), len(tracer.calls)

        def finish(result: object, after: Arguments | None) -> BlockTrace | None:
            if tracer.holds_objects or other_effects() != before or after is None or after.key != arguments.key:
                return None
            if [slot.node for slot in after.slots] != inputs or not dependencies.finish(watcher.stored_names):
                return None
            nodes = [*itertools.takewhile(lambda node: node is not last, reversed(tracer.graph.nodes))][::-1]
            outer = {x for node in nodes for x in node.all_input_nodes}.difference(nodes, inputs)
            sources = [*outer.union(filter(None, map(tracer.placeholder_of, dependencies.tensors)))]
            if not all(x.op == "placeholder" and self._is_as_given(x) for x in sources):
                return None
            if (returned := self._returned(result, after, {*nodes})) is None:
                return None
            steps = [(node, node.args, node.kwargs, dict(node.meta)) for node in nodes]
            added = steps, tracer.assertions[num_assertions:], range(first_draw, tracer.num_random), region
            logged = tracer.calls[num_calls:], [*map(tracer.slot, Flattener.tensors_of(result))]
            return BlockTrace(
                arguments._replace(tensors=[], objects=[]), dependencies, inputs, sources, *added, *logged, *returned
            )

        return finish

    def _returned(self, result: object, arguments: Arguments, nodes: set[Node]) -> tuple[Any, Any] | None:
        """A template holds no traced tensor, which would count as one that the model has kept."""
        tracer, given = self._tracer, {id(x): number for number, x in enumerate(arguments.tensors)}
        spec = (flattener := Flattener(opaque=self._watcher.recorder.numbers)).flatten(result)
        if flattener.passed_along or not {*map(id, flattener.objects)}.isdisjoint(map(id, arguments.objects)):
            return None

        def frozen(slot: Slot) -> Slot | None:
            """Later writes change a slot."""
            if slot in arguments.slots or slot in kept:
                return kept.get(slot, slot)
            if slot.node not in nodes or slot.version != slot.root.version:
                return None
            base = slot.base and frozen(slot.base)
            return None if slot.base and not base else kept.setdefault(slot, Slot(slot.node, base, slot.view))

        kept: dict[Slot, Slot] = {}
        results: list[object] = []
        for x in flattener.tensors:
            if not self._is_plain(x) or not (slot := frozen(tracer.slot(x))) or repr(x.storage_offset()) != "0":
                return None
            results.append((slot, given[id(x)] if id(x) in given else tracer.maker_of_likes(x)))
        numbers = flattener.numbers
        return lambda tensors: unflatten(spec, tensors, {}, numbers), results

    def _renamed(self, template: BlockTrace, block: nn.Module, arguments: Arguments) -> tuple[Any, Any] | None:
        """What takes the place of the nodes that the template reads, and of its modules' paths."""
        tracer = self._tracer
        if template.arguments.key != arguments.key or (pairs := template.dependencies.counterparts(block)) is None:
            return None
        links = [*zip(template.inputs, (slot.node for slot in arguments.slots), strict=True)]
        own = {tracer.placeholder_of(a): tracer.placeholder_of(b) for a, b in pairs if isinstance(a, Tensor)}
        for old, new in own.items():
            if not old or not new or any(old.meta[key] != new.meta[key] for key in ("type", "role", "device")):
                return None
        links += [(x, own.get(x) or x) for x in template.sources]
        nodes = dict(links)
        if any(nodes[old] is not new for old, new in links) or tracer.sparse:
            return None
        if not all(self._is_as_given(nodes[x]) for x in template.sources):
            return None
        return nodes, {tracer.paths.get(id(a)): tracer.paths.get(id(b)) for a, b in pairs if isinstance(a, nn.Module)}

    def _copy(self, template: BlockTrace, block: nn.Module, arguments: Arguments) -> tuple[object] | None:
        """The call's return value, in a tuple. None if the template does not serve."""
        tracer = self._tracer
        if len(tracer.graph.nodes) > MAX_OPERATORS or not (renamed := self._renamed(template, block, arguments)):
            return None
        (nodes, paths), shift = renamed, tracer.num_random - template.draws.start
        regions = collections.defaultdict(lambda: next(tracer.regions))
        if template.region is not None:
            regions[template.region] = tracer.location()["region"]
        for old, args, kwargs, meta in template.steps:
            args, kwargs = map_arg((args, kwargs), nodes.__getitem__)
            new = nodes[old] = add_call(tracer.graph, old.target, args, kwargs)
            new.meta = meta | {"module": paths.get(meta["module"]) or meta["module"]}
            if "random" in meta:
                new.meta["random"] += shift
            if "region" in meta:
                new.meta["region"] = regions[meta["region"]]
        tracer.num_random += len(template.draws)
        tracer.assertions += map(nodes.__getitem__, template.assertions)
        tracer.num_copied_blocks += 1
        slots = dict(zip(template.arguments.slots, arguments.slots, strict=True))

        def copied(slot: Slot) -> Slot:
            if slot not in slots:
                slots[slot] = Slot(nodes[slot.node], slot.base and copied(slot.base), slot.view)
            return slots[slot]

        tensors = []
        for slot, origin in template.results:
            tensors.append(arguments.tensors[origin] if isinstance(origin, int) else origin())
            if not isinstance(origin, int):
                tracer.bind(tensors[-1], copied(slot))
        own: dict[Slot, object] = collections.defaultdict(lambda: object.__new__(Slot))  # only its identity counts
        own |= {tracer.slot(tracer.sources[x]): tracer.slot(tracer.sources[nodes[x]]) for x in template.sources}
        own |= dict(zip(template.returned, map(tracer.slot, tensors), strict=True))
        own |= dict(zip(template.arguments.slots, arguments.slots, strict=True))
        tracer.calls += map_nest(template.calls, Slot, own.__getitem__)
        return (template.build(tensors),)
