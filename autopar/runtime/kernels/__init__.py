"""Operators on one rank's shards."""
