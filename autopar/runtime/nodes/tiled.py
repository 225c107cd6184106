"""A stretch's local calls, made to serve any number of tokens."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autopar.ir.sizes import PerShape
from autopar.runtime.kernels.idle import nothing
from autopar.runtime.kernels.tiles import SHAPED, Tiling, in_tiles
from autopar.runtime.nodes.local_call import LocalCall
from autopar.runtime.step import Step


class TiledCall(NamedTuple):
    """Values are numbered in the order that they are given and made."""

    call: Any  # a LocalCall, or a PerShape of one
    inputs: Sequence[int]
    outputs: Sequence[int]
    dim: int  # of the tokens, in its result
    last_read: Sequence[int]  # the values that nothing needs after it


class TiledStretch(NamedTuple):
    calls: Sequence[TiledCall]
    outputs: Sequence[int]
    flows: Sequence[bool]  # for each output
    input_dims: Sequence[int | None]
    output_dims: Sequence[int]
    length: int
    label: str

    def run(self, step: Step, *inputs: Tensor) -> Sequence[Tensor]:
        calls = [step.lookup(x.call) if isinstance(x.call, PerShape) else x.call for x in self.calls]
        # At some sizes a rank has no share, or an operator runs on gathered operands. Those calls know their sizes.
        if not all(isinstance(call, LocalCall) and call.target is not nothing for call in calls):
            return self._run_tile(step, calls, *inputs)
        body = functools.partial(self._run_tile, step, [*map(_for_any_length, calls, self.calls)])
        return in_tiles(Tiling(body, self.input_dims, self.output_dims, self.length), self.flows, *inputs)

    def _run_tile(self, step: Step, calls: Sequence[Any], *inputs: Tensor) -> list[Tensor]:
        values = dict(enumerate(inputs))
        for call, each in zip(calls, self.calls, strict=True):
            made = call(step, self.label, *(values[number] for number in each.inputs))
            values |= zip(each.outputs, [made] if isinstance(made, Tensor) else made, strict=True)
            del made
            for number in each.last_read:
                del values[number]
        return [values[number] for number in self.outputs]


def _for_any_length(call: LocalCall, place: TiledCall) -> LocalCall:
    if call.target not in SHAPED:
        return call
    shape = [-1 if dim == place.dim else size for dim, size in enumerate(call.args[1])]
    return LocalCall(call.target, (call.args[0], shape), {})
