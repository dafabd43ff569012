"""What a refinement knows: the problem's scales, the known cases, and how each policy does on them.

The search, the repair and the acceptance test read it, and only the loop changes it.
"""
