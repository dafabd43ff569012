"""Repair (Eqs. 2 to 4): exploration, max-ent inverse RL, the policy step and the acceptance rule."""
