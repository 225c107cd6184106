"""Functions of other packages that a capture cannot see into."""
