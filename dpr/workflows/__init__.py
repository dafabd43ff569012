"""The host layer: input checks, compilation, progress and checkpoints around the pure layer."""
