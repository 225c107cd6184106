"""What users run beside training: launching ranks, and checking a model or a rule."""
