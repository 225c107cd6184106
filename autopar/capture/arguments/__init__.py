"""A call's arguments, taken apart into tensors, numbers and the rest."""
