"""Stands in for a wrapped model's `forward`."""
