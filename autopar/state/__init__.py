"""Weights in and out: lazy initialisation, sharding, and checkpoints."""
