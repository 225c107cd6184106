"""Captures `flex_attention` as one operator, whose score and mask functions become its bodies.

torch's own function goes through `torch.compile` and `vmap`, which the tracer cannot follow, and no mode sees the call.
So for one capture it gets other code, as does `create_block_mask`. A block mask is only the mask function's summary,
which each rank makes for its own share.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from autopar import _torch
from autopar.capture.builder import GraphBuilder, pinned
from autopar.errors import GraphBreak
from autopar.ir.body import Body
from autopar.ir.graph import ancestors
from autopar.runtime.kernels.flex import Flex, flex_attention, indexed
from autopar.util.scopes import running_instead

MODULE = "torch.nn.attention.flex_attention"


def _argument() -> Tensor:
    """Stands for a score or an index while a function is traced."""
    raise GraphBreak("A score_mod or mask_mod of flex_attention reads its arguments' values in Python.")


class _Indexing(TorchFunctionMode):
    """Python would read an index that has no dimensions as a number."""

    def __torch_function__(
        self, func: Any, classes: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, object] | None = None
    ) -> Any:
        indices = func is Tensor.__getitem__ and (args[1] if isinstance(args[1], tuple) else (args[1],))
        if indices and all(isinstance(x, Tensor | int) for x in indices) and any(map(torch.is_tensor, indices)):
            given = [x if isinstance(x, Tensor) else torch.full((), x, device=args[0].device) for x in indices]
            return torch.ops.aten.index.Tensor(args[0], given)
        return func(*args, **(kwargs or {}))


@functools.cache
def _unmade_class(block_mask: Any) -> type:
    class UnmadeBlockMask(block_mask):
        """What `create_block_mask` gives during a capture. If it outlives that, it is made when it is first needed."""

        @property
        def shape(self) -> tuple[Any, ...]:
            return *self.counts, *self.seq_lengths

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__") or "arguments" not in vars(self):
                raise AttributeError(name)
            if _torch.is_faking():
                raise GraphBreak("It reads the blocks of a mask for flex_attention that it has made itself.")
            args, kwargs = self.__dict__.pop("arguments")
            self.__dict__.update(vars(sys.modules[MODULE].create_block_mask(*args, **kwargs)))
            return getattr(self, name)

    return UnmadeBlockMask


def _block_table(num_blocks: Tensor, indices: Tensor, size: Any) -> Tensor:
    """For each row of blocks and each column, whether it is listed."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < num_blocks[..., None]
    table = torch.zeros(*indices.shape[:-1], size + 1, dtype=torch.bool, device=indices.device)
    return table.scatter(-1, torch.where(is_listed, indices, size).long(), True)[(None,) * (4 - indices.ndim)]


def _with_blocks(mask: Any) -> Callable[..., Tensor]:
    """The compiled kernel skips the blocks that are not listed, and asks the mask function about no full one."""
    (height, width), size = mask.BLOCK_SIZE, -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])
    kinds = _block_table(mask.kv_num_blocks, mask.kv_indices, size).int()
    if mask.full_kv_indices is not None:
        kinds = kinds + 2 * _block_table(mask.full_kv_num_blocks, mask.full_kv_indices, size).int()

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        kind = kinds[row if kinds.shape[0] > 1 else 0, head if kinds.shape[1] > 1 else 0, query // height, key // width]
        return (kind > 1) | ((kind == 1) & mask.mask_mod(row, head, query, key))

    return mask_mod


class FlexCalls:
    """One capture's calls of the two functions."""

    def __init__(self, tracer: GraphBuilder) -> None:
        self._tracer = tracer
        self._for_this_call: list[weakref.ref[object]] = []  # block masks that follow from its tensors or sizes

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        module = sys.modules[MODULE]
        with (
            running_instead(module.flex_attention, self._attention),
            running_instead(module.create_block_mask, self._block_mask),
            _torch.never_compiling(),
        ):
            yield
        if any(ref() is not None for ref in self._for_this_call):
            raise GraphBreak("It keeps a mask for flex_attention that it has made from this call's inputs.")

    def _trace(self, function: Callable[..., Tensor], like: Tensor, dtypes: Sequence[torch.dtype]) -> Any:
        """The function's body, and the other values that it reads. The body takes those after its own arguments."""
        tracer, graph = self._tracer, Graph()
        arguments = [tracer.call(_argument, (), tracer.blank([], like, dtype)) for dtype in dtypes]
        copies = {tracer.read(x): graph.placeholder(f"argument{number}") for number, x in enumerate(arguments)}
        first, last_input, others = min(copies), max(copies.values()), []
        with _Indexing():
            result = tracer.read(function(*arguments))

        def copy_of(node: Node) -> Node:
            nonlocal last_input
            if node not in copies:
                others.append(node)
                with graph.inserting_after(last_input):
                    last_input = copies[node] = graph.placeholder(f"other{len(others)}")
            return copies[node]

        inside = dict.fromkeys(copies)
        for node in sorted(ancestors([result], lambda x: x >= first)):
            if not inside.keys().isdisjoint(node.all_input_nodes):
                args, kwargs = pinned(torch.fx.map_arg((node.args, node.kwargs), copy_of))
                target: Any = indexed if node.target is torch.ops.aten.index.Tensor else node.target
                inside[node], copies[node] = None, graph.call_function(target, args, kwargs)
        graph.output(copy_of(result))
        return Body(graph), others

    def _block_mask(
        self,
        mask_mod: Callable[..., Tensor],
        B: object,
        H: object,
        Q_LEN: object,
        KV_LEN: object,
        device: torch.device | str | None = None,
        **options: object,
    ) -> Any:
        mask: Any = object.__new__(_unmade_class(sys.modules[MODULE].BlockMask))
        size, counts = options.get("BLOCK_SIZE", 128), (1 if B is None else B, 1 if H is None else H)
        vars(mask).update(
            arguments=((mask_mod, B, H, Q_LEN, KV_LEN, device), options),
            mask_mod=mask_mod,
            seq_lengths=(Q_LEN, KV_LEN),
            BLOCK_SIZE=(size, size) if isinstance(size, int) else size,
            counts=counts,
        )
        others = self._trace(mask_mod, torch.empty(0, device=self._tracer.device), [torch.int64] * 4)[1]
        if others or not all(type(each) is int for each in (*counts, Q_LEN, KV_LEN)):
            self._for_this_call.append(weakref.ref(mask))
        return mask

    def _mask_body(self, mask: Any, query: Tensor, key: Tensor, is_compiled: bool) -> Any:
        if mask is None:
            return None, []
        if tuple(mask.shape[-2:]) != (query.shape[2], key.shape[2]):
            raise ValueError("block_mask was created for other lengths")
        is_unmade = "arguments" in vars(mask)
        body, others = self._trace(
            _with_blocks(mask) if is_compiled and not is_unmade else mask.mask_mod, query, [torch.int64] * 4
        )
        if (
            is_compiled
            and is_unmade
            and any(body.reads(dim) and mask.counts[dim] != query.shape[dim] for dim in (0, 1))
        ):
            raise GraphBreak("A mask for flex_attention differs between rows or heads that share its blocks.")
        return body, others

    def _as_operands(self, values: list[Node]) -> list[Node]:
        return values if torch.is_grad_enabled() else [*map(self._tracer.detached, values)]

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any = None,
        block_mask: Any = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        kernel_options: Any = None,
        *,
        return_aux: Any = None,
    ) -> Any:
        tracer, is_compiled = self._tracer, _torch.is_under_compile()
        if return_aux and return_aux.max_scores:
            raise tracer.error("asks flex_attention for its greatest scores")
        if not query.ndim == key.ndim == value.ndim == 4 or query.shape[3] != key.shape[3]:
            raise ValueError("query, key and value must have four dimensions, and fit one another")
        if query.shape[1] != key.shape[1] and (not enable_gqa or query.shape[1] % key.shape[1]):
            raise ValueError("the heads of query and key do not fit one another")
        if torch.is_autocast_enabled(device := tracer.device.type) and query.dtype != torch.float64:
            query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
        wide = torch.promote_types(query.dtype, torch.float32)
        score, score_reads = self._trace(score_mod, query, [wide, *[torch.int64] * 4]) if score_mod else (None, [])
        mask, mask_reads = self._mask_body(block_mask, query, key, is_compiled)
        wants_lse, options = (
            bool(return_lse or (return_aux and return_aux.lse)),
            (*sorted((kernel_options or {}).items()),),
        )
        size = tuple(block_mask.BLOCK_SIZE) if block_mask is not None else ()
        flex = Flex(
            None if score is None or score.is_identity else score, mask, pinned(scale), wants_lse, size, options
        )
        blanks = tracer.blank([*query.shape[:3], value.shape[3]], query), tracer.blank(query.shape[:3], query, wide)
        reads = [*map(self._as_operands, (score_reads, mask_reads))]
        out, *lse = tracer.call(flex_attention, (query, key, value, *reads, flex), blanks[: 1 + wants_lse], False)
        if return_aux:
            return out, sys.modules[MODULE].AuxOutput(lse=lse[0] if lse else None, max_scores=None)
        return (out, *lse) if lse else out
