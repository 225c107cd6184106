"""Model to FX graph."""
