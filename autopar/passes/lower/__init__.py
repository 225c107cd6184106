"""Turns the sharded graph into the code that one rank runs."""
