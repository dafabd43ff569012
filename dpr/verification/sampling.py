"""What independent samples say about a failure rate."""

from scipy import special


def failure_bound(failures: int, samples: int, confidence: float = 0.99) -> float:
    """The one-sided Clopper-Pearson upper bound. SciPy's float64 is needed: in float32 it is far too low.

    >>> round(failure_bound(0, 1_000_000, 0.95), 8)
    3e-06
    """
    return 1.0 if failures >= samples else float(special.betaincinv(failures + 1, samples - failures, confidence))
