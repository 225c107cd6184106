"""Rewrites the captured graph, before the search."""
