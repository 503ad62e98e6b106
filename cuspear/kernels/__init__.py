"""Plans: pure functions from tensors and a target to launches. They need no GPU."""
