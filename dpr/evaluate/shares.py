"""How a refinement divides its `budget`. Each share is the most that one use may take, and what it leaves passes on."""

LEAST_BUDGET = 256  # with less, some of these shares would not hold one rollout
MOST_BUDGET = 10**9  # rollouts are counted in 32 bits

# The loop:
CHUNK = 1 / 256  # so that little goes to the repeats that fill up a chunk
CASES = 1 / 48  # each of three kinds of known case; every trial of a candidate runs them all
SCREEN = 1 / 2  # one search, so that a failure which it finds late can still be repaired
CLOSING_SEARCH = 1 / 20  # kept back from the repair, for the search of its last candidate

# Kept back from the loop, for what comes before and after it:
OUTSIDE_LOOP = 1 / 5
PROBE = 1 / 40  # of the budget, for conditions that have no effect
VERIFIER = 1 / 16  # for all its attempts; the prover itself makes no rollouts
DRIFT = 1 / 128  # runs on which the change of the action is measured

# The report's steps, in order. Each takes a share of what is still left, and a paired sample takes it twice.
CHOICE = 1 / 8  # the paired sample that may prefer the original policy to one that is not clean
FRESH = 0.3  # the paired sample that bounds the failure rate
KNOWN = 1 / 4  # the result's runs from the known cases
RESCUE = 1 / 2  # attempts to save the starts that still fail
WIDER = 1 / 4  # the paired sample on a wider box
ORIGINAL = 1 / 2  # the original policy's runs from its counterexamples, which leaves room to replay some
