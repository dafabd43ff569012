"""Verdicts: a bound from samples, and a proof by affine arithmetic with branch and bound."""
