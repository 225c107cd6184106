"""Runs the model's code on stand-ins, undoes what it has changed, and checks that it has kept none of them."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from autopar import _torch
from autopar.capture.arguments.call import Call
from autopar.capture.arguments.structure import Flattener
from autopar.capture.arguments.unread import watching_unread
from autopar.capture.builder import Setting
from autopar.capture.libraries.intercept import intercept_libraries
from autopar.capture.python_calls import PythonCalls
from autopar.capture.python_state.edits import Edit
from autopar.capture.python_state.held import HeldTensors
from autopar.capture.python_state.recorder import Recorder
from autopar.capture.python_state.watching import Watcher
from autopar.capture.repeats import Repeater, repeated_blocks
from autopar.capture.stand_ins import escapes
from autopar.capture.stand_ins.effects import Effect, Effects
from autopar.capture.stand_ins.numbers import Numbers
from autopar.capture.symbols import SYMBOLIC
from autopar.capture.tracer import Tracer
from autopar.errors import CaptureError, GraphBreak
from autopar.runtime.params.replaced import current
from autopar.util.frames import innermost_line
from autopar.util.scopes import on_this_thread
from autopar.util.strides import gaps_of, strides_for

_OWN_KERNEL = (
    "It takes a tensor's address{place}, as for a kernel of its own. A graph can hold that as a "
    "torch.library.custom_op with register_fake."
)


class KeepsNewObject(GraphBreak):
    """If the object fills a cache, later calls will find it there, and can be captured."""


class Trace(NamedTuple):
    """What is left when the model's code has run, and its changes have been undone."""

    tracer: Tracer
    watcher: Watcher
    output: object
    edits: list[Edit]
    objects: list[object]  # the copies of the call's
    given: list[object]
    conditions: list[Callable[[], bool]]


def run_on_stand_ins(
    model: torch.nn.Module, forward: Callable[..., object], call: Call, setting: Setting, held: HeldTensors
) -> Trace:
    _torch.parametrize_without_moving()
    tracer, symbols = Tracer(setting), setting.symbols
    for tensor, name in zip(map(current, held.tensors), held.names, strict=True):
        own_name = tracer.parameter_names.get(id(tensor))
        tracer.add_source(tensor, "parameter" if own_name else "state", own_name or name)
    numbers = iter(symbols.numbers if symbols else call.numbers)
    scalars, fakes = [next(numbers) for _ in call.scalars], []
    for x, name, order in zip(call.tensors, call.names, call.orders, strict=True):
        shape = [next(numbers) for _ in x.shape]
        strides = strides_for(shape, order, gaps_of(x) if setting.has_gaps else None)
        fakes.append(tracer.add_source(x, "input", name, shape, strides))
    copies: dict[int, object] = {}
    args, kwargs = call.rebuild(fakes, scalars, copies, given := call.stand_ins(fakes))

    faked = {"Tensor", "Parameter", *(type(value).__name__ for _, value in call.hidden)}
    watcher = Watcher(tracer.real, faked | {"int", "float", "__name__"} if symbols else faked, setting.is_repeat)
    if setting.copies_blocks and not setting.differentiates and not setting.inline:
        watcher.intercept_calls(repeated_blocks(model), Repeater(tracer, watcher).call)
    recorder, put_back, conditions = watcher.recorder, held.replace(tracer.fake), list[Callable[[], bool]]()
    has_symbols = any(isinstance(x, SYMBOLIC) for x in scalars)
    with call.holding(scalars), _torch.symbolic_math() if has_symbols else contextlib.nullcontext():
        try:
            answering, watching = (
                _answering(tracer, recorder, conditions),
                watcher.watching(model, forward, call.passed_along),
            )
            with _without_counters(), watching_unread(given), answering, _tracing(tracer, watcher), watching:
                output = forward(*args, **kwargs)
        finally:
            try:
                has_cached = _empty_caches(recorder)
                edits = recorder.undo(watcher.stored_names, lambda added: escapes.has_stand_in(added, recorder.numbers))
            finally:
                put_back()
    if has_cached:
        raise GraphBreak(f"It keeps a tensor in the cache of {has_cached.__name__}.")
    return Trace(tracer, watcher, output, edits, [copies[number] for number in range(len(copies))], given, conditions)


@contextlib.contextmanager
def _answering(tracer: Tracer, recorder: Recorder, conditions: list[Callable[[], bool]]) -> Iterator[None]:
    """Symbols answer as numbers do, and what the model prints or logs is held back."""
    numbers = Numbers()

    sources: set[bool] = set()  # whether a custom function has an effect, and whether other code has one

    def add(effect: Effect) -> None:
        sources.add(is_in_function := tracer.inside_function is not None)
        if len(sources) > 1 and not tracer.inline:  # a graph's effects come after all that its functions print
            recorder.give_up("It prints or logs both within a custom function and outside.", GraphBreak)
        if not (is_in_function or tracer.inline):  # a custom function runs in each call
            numbers.fix_messages()
            tracer.effects.append(effect)

    effects = Effects(add, conditions.append, lambda reason: recorder.give_up(reason, GraphBreak), recorder.caches)
    try:
        with effects.holding_back(), numbers.answering() if tracer.symbols else contextlib.nullcontext():
            yield
    except Exception:
        for effect in tracer.effects:  # a library may not say it again, when the model runs in Python
            effect.perform() if effect.in_library else None
        raise


@contextlib.contextmanager
def _without_counters() -> Iterator[None]:
    """This thread skips the hooks of torch's counters. They look for autograd's nodes, which a capture lacks."""
    everyone = [(hooks, key, hook) for hooks in _torch.global_forward_hooks() for key, hook in hooks.items()]
    watching = [each for each in everyone if _torch.only_watches(each[-1])]
    for hooks, key, hook in watching:
        hooks[key] = functools.wraps(hook)(on_this_thread(lambda *_: None, hook))
    try:
        yield
    finally:
        for hooks, key, hook in watching:
            if key in hooks:
                hooks[key] = hook


def _empty_caches(recorder: Recorder) -> Any:
    """Those of functions, if they have got a stand-in. Returns one of these functions."""
    filled = [function for function, misses in recorder.caches.items() if function.cache_info().misses > misses]
    spoilt = [function for function in filled if escapes.has_stand_in(gc.get_referents(function), recorder.numbers)]
    for function in spoilt:
        function.cache_clear()
    return next(iter(spoilt), None)


def refuse_escapes(trace: Trace, flattener: Flattener) -> None:
    """Nothing of this call may be left in what later calls share."""
    tracer, known = trace.tracer, trace.watcher.recorder.numbers
    for kept, place in tracer.kept:
        if what := escapes.of_one_call(kept, known):
            raise GraphBreak(f"{place.removesuffix('.')} that holds {what}, of which each call makes its own.")
    for kept in flattener.passed_along:
        if what := escapes.of_one_call(kept, known):
            raise KeepsNewObject(f"The model returns or keeps an object that holds {what}, which the call has made.")
    for x in (*tracer.sources.values(), *flattener.tensors):
        if names := _torch.added_attributes(x):
            raise GraphBreak(f"The model gives a tensor the attribute {names[0]}.")
    tracer.kept.clear()
    _refuse_leaks(tracer, flattener.tensors)


@contextlib.contextmanager
def _tracing(tracer: Tracer, watcher: Watcher) -> Iterator[None]:
    calls, caches_casts = PythonCalls(tracer, watcher), torch.is_autocast_cache_enabled()
    intercepting = _torch.intercept_functions(calls.call_function)
    torch.set_autocast_cache_enabled(False)
    autograd = contextlib.nullcontext() if tracer.differentiates else _torch.below_autograd()
    is_plain = not tracer.differentiates and not tracer.inline
    libraries = intercept_libraries(tracer) if is_plain else contextlib.nullcontext()
    listing = tracer.expert_loops.listing() if tracer.expert_loops else contextlib.nullcontext()
    attributes = mock.patch.object(
        _torch.FakeTensor,
        "__getattr__",
        lambda x, name: calls.missing_attribute(x, name, sys._getframe(1)),
        create=True,
    )
    try:
        quiet = _torch.quiet_fake_tensors()
        with autograd, intercepting, libraries, listing, attributes, quiet, tracer.fake_mode, tracer, calls:
            yield
    except RuntimeError as error:
        if not _torch.wanted_an_address(error):
            raise
        raise GraphBreak(_OWN_KERNEL.format(place=innermost_line(error))) from error
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
    if calls.wants_address:
        raise GraphBreak(_OWN_KERNEL.format(place=""))


def _refuse_leaks(tracer: Tracer, reachable: list[Tensor]) -> None:
    """A traced tensor that is still alive was stored somewhere that later calls would not update."""
    expected = set(map(id, reachable))

    def alive() -> tuple[Tensor, ...]:  # a function of its own, or the cell of `x` would count as a holder
        return tuple(x for ref in tracer.made if (x := ref()) is not None and id(x) not in expected)

    def held() -> list[Tensor]:
        suspects = alive()
        # A view keeps its base alive too, but not through a Python object.
        holders = [holder for holder in gc.get_referrers(*suspects) if holder is not suspects] if suspects else []
        ids = set(map(id, gc.get_referents(*holders)))
        return [x for x in suspects if id(x) in ids]

    for generation in (1, 2):  # a cycle of garbage may hold one. The young ones are much quicker to collect.
        if not held():
            return
        gc.collect(generation)
    if leaked := held():
        meta = tracer.slot(leaked[-1]).node.meta
        raise CaptureError(
            f"The tensor made at {meta['source']} is kept outside the model, for example by a hook or in a global. "
            "A graph cannot repeat that. Return the tensor, or store it on a module."
        )
