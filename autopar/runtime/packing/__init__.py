"""Finds the live tokens of one batch, and gives each a place."""
