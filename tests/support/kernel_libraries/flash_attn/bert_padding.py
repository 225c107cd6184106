"""Between padded rows and their real tokens, end to end."""

import torch


def unpad_input(x, mask):
    indices, lengths = mask.flatten().nonzero()[:, 0], mask.sum(1, dtype=torch.int32)
    edges = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return x.flatten(0, 1)[indices], indices, edges, lengths.max().item()


def pad_input(x, indices, rows, length):
    return x.new_zeros(rows * length, *x.shape[1:]).index_put((indices,), x).unflatten(0, (rows, length))
