"""A plan, its file and its reports."""
