"""Parameters, gradients and optimizer state as DTensors."""
