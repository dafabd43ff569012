"""The `Policy` pytree, Flax networks and file formats."""
