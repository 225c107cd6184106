"""batch="local": each rank runs the model's own code on its own inputs, and only weights and gradients travel."""
