"""What runs during a step. Nothing here imports passes, rules or cost."""
