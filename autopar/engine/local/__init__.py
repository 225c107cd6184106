"""batch="local", which has DDP's meaning: each rank makes calls of its own."""
