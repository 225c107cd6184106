"""Runs any of torch's operators on parameters and gradients, with the result that one device would give.

One way is always right: gather the operands, run the operator on every rank, and write each rank's shard back. Three
shortcuts spare the gather: elementwise operators run on the shards, reductions to a number combine the shards' results,
and views wait until they are used.

A result that is made from parameters alone is again a `Value`. One that a plain tensor has gone into is plain, since it
may differ between the ranks. So the gradient of a plain tensor is plain too.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import AutoparError
from autopar.runtime.comm.copies import mark_queue
from autopar.runtime.comm.world import World
from autopar.runtime.params.reductions import REDUCTIONS, to_scalars
from autopar.runtime.params.shards import Shards, ShardView, Value, agreed, own_part, same_on_all_ranks, whole_shards
from autopar.runtime.params.store import ParameterStore
from autopar.util.strides import channels_last, strides_for

aten = torch.ops.aten
_VALUES = (Shards, ShardView)
_BLANKS = {aten.zeros_like, aten.ones_like, aten.empty_like, aten.full_like, aten.zero_, aten.fill_}
_ELEMENTWISE = {aten.clone, aten._to_copy, aten.copy_, aten.fill, aten.masked_fill, aten.masked_fill_, *_BLANKS}
_NEW = {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}
READ_NO_VALUES = {*_BLANKS, *_NEW}
_DRAWS_ANEW = {aten.normal_, aten.uniform_, aten.random_, aten.rand_like, aten.randn_like, aten.randint_like}
# A partial sum stays one under these, if all their operands are partial or numbers.
_SCALINGS = {aten.clone, aten.zero_, aten.zeros_like, aten.empty_like, aten.mul, aten.mul_, aten.neg}
_ADDITIONS = {aten.add.Tensor, aten.add_.Tensor, aten.copy_.default}
_ON_SPARSE_SHARDS = {*_SCALINGS, aten.add, aten.add_, aten.sub_, aten.div, aten.div_, aten.neg_, aten._to_copy}
# torch ignores a lazy conjugation or negation below the dispatcher, so these views are read as copies.
_COPYING_VIEWS = {aten._conj.default: aten.conj_physical.default, aten._neg_view.default: aten.neg.default}
_UPDATE_STATISTICS = {aten.native_batch_norm.default, aten.cudnn_batch_norm.default}  # their schemas do not say so
_LIST_PREFIXES = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_NOT_ELEMENTWISE_LISTS = {"_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm"}


def map_operands(
    function: Callable[[Any], Any], args: Sequence[object], kwargs: dict[str, object]
) -> tuple[Any, dict[str, Any]]:
    """An operator's arguments nest only in lists, and this is several times as fast as a pytree."""

    def each(x: Any) -> Any:
        return [*map(each if _is_nested(x) else function, x)] if type(x) in (list, tuple) else function(x)

    return [*map(each, args)], {name: each(x) for name, x in kwargs.items()} if kwargs else kwargs


def flat(items: Any) -> list[Any]:
    found: list[Any] = []
    for item in items:
        if type(item) in (list, tuple):
            found += flat(item) if _is_nested(item) else item
        else:
            found.append(item)
    return found


def _is_nested(items: Sequence[object]) -> bool:
    """As the tensors that `all_gather` writes to are."""
    return bool(items) and type(items[0]) is list


def map_results(function: Callable[[Any], object], result: object) -> object:
    if isinstance(result, list | tuple) and not isinstance(result, ShardView):
        return type(result)([map_results(function, x) for x in result])
    return function(result)


class Operation:
    """One call of an operator, in which `Value`s stand for the parallel tensors."""

    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any], records: bool) -> None:
        """`records` says that autograd will give a gradient to some operand."""
        self.op, self.args, self.kwargs, self.records = op, args, kwargs, records
        self.operands = flat([*args, *kwargs.values()])
        self.values: list[Value] = [x for x in self.operands if isinstance(x, _VALUES)]
        self.plain: list[Tensor] = [x for x in self.operands if isinstance(x, Tensor)]
        written = (args[at] if at < len(args) else kwargs.get(name) for at, name in _torch.written_positions(op))
        statistics = args[3:5] if op in _UPDATE_STATISTICS and args[5] else ()
        self.written = [x for x in (*flat(written), *statistics) if x is not None]

    @property
    def world(self) -> World:
        return self.values[0].base.owner

    @property
    def store(self) -> ParameterStore:
        return self.values[0].base.store

    def call(self, convert: Callable[[Any], Any]) -> Any:
        args, kwargs = map_operands(convert, self.args, self.kwargs)
        return self.op(*args, **kwargs)

    def by_index(self) -> Iterator[Operation]:
        """An operator on lists, as one call for each of their tensors."""
        for at in range(len(self.args[0])):
            args = [x[at : at + 1] if isinstance(x, list) else x for x in self.args]
            yield Operation(self.op, args, self.kwargs, self.records)

    @property
    def has_only_constants(self) -> bool:
        """Whether the plain operands are just numbers, such as a learning rate, with no gradient in play."""
        if not self.plain:
            return True
        return not (self.records or any(x.ndim for x in self.plain) or _torch.backward_pass() >= 0)

    @property
    def is_own(self) -> bool:
        return all(x.base.is_own for x in self.values)

    def note_writes(self) -> None:
        if named := [x.base for x in self.written if isinstance(x, _VALUES) and x.base.name]:
            scalars = (x.local if isinstance(x, Shards) and not x.shape else x for x in self.operands)
            numbers = [number for x in scalars if (number := _number(x)) is not None]
            named[0].note_write(len(named), self.op.__name__, numbers)
            named[0].store.note_scalars(self.plain[:1])

    def agree_on_written_values(self) -> None:
        """What goes into a weight or a sharded tensor must be the same on every rank."""
        bases = [x.base for x in self.written if isinstance(x, _VALUES)]
        if not (target := next((x for x in bases if (x.name or not x.is_whole) and not x.is_own), None)):
            return

        def agree(x: object) -> Any:
            if any(x is each for each in self.written):
                return x
            if isinstance(x, _VALUES) and x.base.per_rank:
                x = x.read()
            return agreed(target.owner, x, target.label) if isinstance(x, Tensor) and x.ndim else x

        if any(x.ndim for x in self.plain) or any(x.base.per_rank for x in self.values):
            self.__init__(self.op, *map_operands(agree, self.args, self.kwargs), self.records)  # type: ignore[misc]


def _number(x: object) -> object:
    if isinstance(x, Tensor):
        return x.item() if x.is_cpu and not x.ndim else None  # a GPU would have to be waited for
    return x if isinstance(x, int | float) else None


def on_sparse(call: Operation) -> object:
    """An operator with a sparse gradient. Scaling one, or adding it to a tensor, works on the shards."""
    first, packet = call.operands[0], call.op.overloadpacket
    alike = isinstance(first, Shards) and all(isinstance(x, Shards) and x.is_like(first) for x in call.values)
    if not (
        alike
        and packet in _ON_SPARSE_SHARDS
        and call.has_only_constants
        and (not first.is_partial or _keeps_partial(call, first))
    ):
        for value in call.values:
            if value.base.local.is_sparse:
                value.base.make_whole()
        return _gathering(call)
    if packet is aten.add_ and first.local.is_sparse and not call.values[-1].base.local.is_sparse:
        first.local = first.local.to_dense()  # as autograd does, when a dense gradient follows a sparse one
    result = call.call(lambda x: x.local if isinstance(x, Shards) else x)
    call.note_writes()
    return result if call.written else first.like(result)


@functools.cache
def handler_of(op: _torch.OpOverload) -> Callable[[Operation], object]:
    packet, name = op.overloadpacket, op.overloadpacket.__name__
    if op.namespace == "c10d":
        return _collective
    if op.is_view:
        return _view
    if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
        return _unscale
    if op in REDUCTIONS or op is aten._foreach_norm.Scalar:
        return _reduction
    if packet in _NEW:
        return _new
    if name.startswith(_LIST_PREFIXES) and name not in _NOT_ELEMENTWISE_LISTS:
        return _on_lists
    tags = {*op.tags, *getattr(_torch.out_of_place(op), "tags", ())}
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return _elementwise if packet in _ELEMENTWISE or (is_pointwise and _torch.returns_tensors(op)) else _gathering


def run_now(call: Operation) -> object:
    return (on_sparse if any(x.base.memory.is_sparse for x in call.values) else handler_of(call.op))(call)


def is_elementwise(op: _torch.OpOverload) -> bool:
    return handler_of(op) is _elementwise


def works_on_lists(op: _torch.OpOverload) -> bool:
    """Whether it is elementwise on each tensor of some lists."""
    return handler_of(op) is _on_lists


def _view(call: Operation) -> Any:
    op, (source, *args), kwargs = _COPYING_VIEWS.get(call.op, call.op), call.args, call.kwargs
    if not isinstance(source, _VALUES):
        return _gathering(call)
    if isinstance(source, ShardView):
        steps, meta = source.steps, source.meta
    else:
        strides = strides_for(source.shape, source.order)
        steps, meta = (), torch.empty_strided(source.shape, strides, dtype=source.memory.dtype, device="meta")
    result = op(meta, *args, **kwargs)
    if not isinstance(result, Tensor):
        return [ShardView(source.base, (*steps, (op, tuple(args), kwargs, at)), x) for at, x in enumerate(result)]
    if op is aten.view.default and result.shape == meta.shape:
        return source
    return ShardView(source.base, (*steps, (op, tuple(args), kwargs, None)), result)


def _new(call: Operation) -> Any:
    """`new_zeros` and the like, which read no values. A tensor of the source's own shape gets its layout."""
    source, shape, *rest = call.args
    if isinstance(source, Shards) and tuple(shape) == source.shape and not source.is_partial:
        op, rest = (aten.new_empty.default, []) if call.op is aten.new_empty_strided.default else (call.op, rest)
        return source.like(op(source.local, source.local.shape, *rest, **call.kwargs))
    local = source.base.local
    local = local.new_empty(0, dtype=source.meta.dtype) if isinstance(source, ShardView) else local
    return whole_shards(call.store, call.op(local, shape, *rest, **call.kwargs))


def _keeps_partial(call: Operation, target: Shards) -> bool:
    others = [x for x in call.operands if not (isinstance(x, Shards) and x.is_like(target))]
    if call.op in _ADDITIONS:
        return all(isinstance(x, Shards) and x.is_like(target) for x in call.args[:2])
    numbers = not any(isinstance(x, (*_VALUES, Tensor)) for x in others)
    return call.op.overloadpacket in _SCALINGS and len(call.values) == 1 and numbers


def _elementwise(call: Operation) -> Any:
    if call.written:
        call.agree_on_written_values()
    candidates = call.written or [x for x in call.values if isinstance(x, Shards) and not x.is_whole] or call.values
    target = candidates[0]
    if not isinstance(target, Shards) or call.kwargs.get("device") == torch.device("meta"):
        return _gathering(call, agreed=True)
    if not (target.is_partial and _keeps_partial(call, target)):
        for value in call.values:
            value.base.reduce()
    unlike = [x for x in call.values if x is not target and not (isinstance(x, Shards) and x.is_like(target))]
    shapes = [x.shape for x in (*unlike, *call.plain) if x.shape]
    if shapes and torch.broadcast_shapes(target.shape, *shapes) != target.shape:
        return _gathering(call, agreed=True)
    if any(x is each for x in unlike for each in call.written):
        return _gathering(call, agreed=True)
    may_differ = not call.has_only_constants or any(x.base.per_rank for x in call.values)
    if may_differ and (target.is_whole or not (call.written or _may_stay_sharded(call, target))):
        return _gathering(call, agreed=True)

    def local(x: Any) -> Any:
        if isinstance(x, Shards) and (x is target or x.is_like(target)):
            return x.local
        if isinstance(x, Shards) and (x.shape, x.mesh, x.owner.control) == (target.shape, target.mesh, control):
            return x.read(target.layout)
        x = x.read() if isinstance(x, _VALUES) else x
        if isinstance(x, Tensor) and x.ndim:
            return own_part(target.world, x.expand(target.shape), target.layout).to(target.local.device)
        return x

    control = target.owner.control
    result = call.call(local)
    if call.written:
        call.note_writes()
        return result
    return map_results(lambda x: _in_format(target.like(x.contiguous()), call.kwargs.get("memory_format")), result)


def _in_format(shards: Shards, memory_format: torch.memory_format | None) -> Shards:
    if memory_format not in (None, torch.preserve_format):
        shards.order = None if memory_format is torch.contiguous_format else channels_last(len(shards.shape))
    return shards


def _may_stay_sharded(call: Operation, target: Shards) -> bool:
    """Whether each rank may work on its shard of the plain operands, as for a mask or the gradient of a penalty."""
    if any(x.base.per_rank for x in call.values) or (call.records and any(x.requires_grad for x in call.plain)):
        return False
    return same_on_all_ranks(target.owner, call.plain, target.label)


def _on_lists(call: Operation) -> object:
    """A `foreach` or fused operator: at once where its lists are laid out alike, or else tensor by tensor."""
    lists = [x for x in call.args if isinstance(x, list) and x]
    if any(isinstance(x, (*_VALUES, Tensor)) and x.shape for x in (*call.args, *call.kwargs.values())):
        return _gathering(call)

    def is_aligned(first: object, *others: object) -> bool:
        if not isinstance(first, Shards) or first.is_partial:
            return False
        return not others or all(
            x.is_like(first) and not x.per_rank if isinstance(x, Shards) else not getattr(x, "shape", ())
            for x in others
        )

    if not call.records and all(map(is_aligned, *lists)):
        results = call.call(lambda x: x.local if isinstance(x, Shards) else x.read() if isinstance(x, ShardView) else x)
        call.note_writes()
        return results and [x.like(result) for x, result in zip(lists[0], results, strict=True)]
    results = []
    for one in call.by_index():
        results += (_elementwise(one) if one.values else call.op(*one.args, **call.kwargs)) or ()
    return None if call.written else results


def _unscale(call: Operation) -> None:
    """GradScaler must hear of an inf on any rank."""
    grads, found_inf, inverse_scale = call.args
    for value in call.values:
        value.base.reduce()
    if found_inf.device != call.world.device:  # for offloaded gradients, it has only begun to copy both to the host
        mark_queue(call.world.device).synchronize()
    call.op([x.local if isinstance(x, Shards) else x for x in grads], found_inf, inverse_scale)
    if call.is_own:
        return
    with call.world.reducing("the gradients that are unscaled"):
        if call.world.size > 1:
            found_inf.copy_(call.world.everyone.all_reduce(found_inf.to(call.world.device).view(1)).wait()[0] > 0)


def _reduction(call: Operation) -> object:
    op, (first, *args) = call.op, call.args
    single = not isinstance(first, list)
    op, xs = (op, [first]) if single else (aten.linalg_vector_norm.default, first)
    control, common = call.world.control, dict.fromkeys(x for x in xs if isinstance(x, Shards) and not x.per_rank)
    sharded = [x for x in common if not x.is_whole and x.owner.control is control]
    whole = [] if single else [x for x in common if x.is_whole]
    found = to_scalars(op, sharded, args, call.kwargs) if sharded else {}
    if whole:
        found.update(zip(whole, call.op([x.local for x in whole], *args, **call.kwargs), strict=True))

    def reduce(at: int, x: Any) -> Any:
        """Of the many norms that clipping takes, one parallel tensor is enough to make their total one."""
        if isinstance(x, Shards) and x in found:
            return found.pop(x) if at and not call.records else whole_shards(call.store, found.pop(x))
        one = Operation(op, [x, *args], call.kwargs, call.records)
        return _gathering(one) if one.values else op(x, *args, **call.kwargs)

    return reduce(0, first) if single else [*itertools.starmap(reduce, enumerate(xs))]


def _collective(call: Operation) -> Any:
    for value in call.values:
        if not value.base.is_whole or (value.base.order and value is not value.base):
            raise AutoparError(
                f"torch.distributed cannot send {value.base.label}, which is sharded. The ranks already agree on "
                "weights and gradients. Use .to_local() for this rank's shard, or .full_tensor() for a whole copy."
            )
    return call.call(lambda x: x.read() if isinstance(x, _VALUES) else x)


@contextlib.contextmanager
def drawing_alike(shards: Shards, generator: torch.Generator | None = None) -> Iterator[None]:
    """Every rank draws what the first would. One that was seeded differently then gets its own state back."""
    world, device = shards.owner, shards.local.device
    if generator is None:
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    own = generator.get_state()
    digest = zlib.crc32(own.numpy().data)
    with world.reading(f"random numbers for {shards.label}", digest) as everyone:
        if any(theirs != digest for theirs in everyone):
            generator.set_state(world.on_first(lambda: own))
    try:
        yield
    finally:
        if everyone[0] != digest:
            generator.set_state(own)


def _gathering(call: Operation, agreed: bool = False) -> object:
    if call.written and not agreed:
        call.agree_on_written_values()
    op, packet = call.op, call.op.overloadpacket
    draws = torch.Tag.nondeterministic_seeded in op.tags
    wholes: dict[Shards, Tensor] = {}
    for value in call.values:
        if (base := value.base) not in wholes:
            base.reduce()
            unread = value is base and not base.is_whole and packet in _DRAWS_ANEW
            wholes[base] = base.local.new_empty(base.shape) if unread else base.read()
            wholes[base] = base.as_seen(wholes[base])
    args, kwargs = map_operands(lambda x: x.on(wholes[x.base]) if isinstance(x, _VALUES) else x, call.args, call.kwargs)
    is_common = call.has_only_constants and not any(base.per_rank for base in wholes)
    targets = [x for x in call.written if isinstance(x, _VALUES)]
    if any(step[0] in _COPYING_VIEWS.values() for x in targets if isinstance(x, ShardView) for step in x.steps):
        raise AutoparError(f"{targets[0].base.label} cannot be written to through a conjugated view.")
    is_joint_draw = draws and (is_common or targets) and not call.is_own
    with (
        drawing_alike(call.values[0].base, call.kwargs.get("generator")) if is_joint_draw else contextlib.nullcontext()
    ):
        result = op(*args, **kwargs)
    pairs = zip(call.operands, flat([*args, *kwargs.values()]), strict=True)
    if targets and any(isinstance(x, _VALUES) and x.shape != whole.shape for x, whole in pairs):
        raise AutoparError(f"{op} would resize {targets[0].base.label}. Leave out its out= argument.")
    for base in {x.base: None for x in targets}:
        if not base.is_whole or base.order:
            base.write_back(wholes[base])
        if base.is_whole and not base.name and not is_common:
            base.per_rank = True
    call.note_writes()

    def wrap(x: object) -> object:
        if not (is_common and type(x) is Tensor and x.layout is torch.strided) or x.is_meta or x.is_quantized:
            return x
        if packet in _DRAWS_ANEW and isinstance(source := call.values[0], Shards):
            return source.like(own_part(source.world, x, source.layout))
        return whole_shards(call.store, x)

    return map_results(wrap, result)
