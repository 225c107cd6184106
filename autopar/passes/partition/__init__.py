"""Turns the search's answer into the sharded graph."""
