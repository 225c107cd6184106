"""Chooses a layout for every tensor."""
