"""Rewrites the sharded graph, alike on every rank."""
