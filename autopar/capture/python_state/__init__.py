"""The Python values that a captured call has read, by which its graph is guarded."""
