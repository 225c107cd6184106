"""Rewrites the logical graph to compute only the tokens that count."""
