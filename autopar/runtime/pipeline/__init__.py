"""Runs a pipeline's stages."""
