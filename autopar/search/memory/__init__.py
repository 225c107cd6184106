"""Fits a choice of layouts into a memory limit."""
