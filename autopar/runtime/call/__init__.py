"""Takes a call's inputs, runs its graph and returns its outputs."""
