"""Which part of a tensor a rank holds under a layout."""

import torch
import torch.distributed as dist
from harness import assert_close

from autopar.ir.layout import PARTIAL, REPLICATED, Split


def part_of(world, tensor, layout):
    """Written apart from autopar's own geometry. Partial sums get unequal parts of both signs."""
    indices = [torch.arange(size) for size in tensor.shape]
    units = {}
    for axis, placement in enumerate(layout):
        size, at = world.mesh[axis], world.coordinate[axis]
        if placement == PARTIAL:
            noise = 3 * torch.randn(size, *tensor.shape, dtype=tensor.dtype)
            tensor = tensor / size + (noise - noise.mean(0))[at]
        elif isinstance(placement, Split):
            count = tensor.shape[placement.dim] // (placement.outer * placement.inner)
            kept = units.get(placement, torch.arange(count))
            chunk = -(-len(kept) // size)
            units[placement] = kept[at * chunk : (at + 1) * chunk]
            mine = indices[placement.dim]
            indices[placement.dim] = mine[torch.isin(mine // placement.inner % count, units[placement])]
    for dim, index in enumerate(indices):
        tensor = tensor.index_select(dim, index)
    return tensor.clone()


def assert_laid_out(world, part, expected, layout, what, tolerance):
    part = part.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    for axis, placement in enumerate(layout):
        if placement == PARTIAL:
            dist.all_reduce(part, group=world.device_mesh.get_group(axis))
    mine = part_of(world, expected.detach(), [REPLICATED if p == PARTIAL else p for p in layout])
    assert_close(part, mine, what, floor=1, tolerance=tolerance)
