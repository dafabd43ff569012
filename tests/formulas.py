"""Random formulas, and their robustness straight from the definitions."""

import math

from hypothesis import strategies as st

windows = st.one_of(st.none(), st.tuples(st.integers(0, 4), st.integers(0, 6)).map(lambda w: (w[0], w[0] + w[1])))
atoms = st.tuples(st.sampled_from([">", ">=", "<", "<=", "==", "!="]), st.sampled_from("xy"), st.integers(-2, 2))
trees = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["not", "next", "s_next", "prev", "s_prev"]), inner),
        st.tuples(st.sampled_from(["and", "or", "->", "iff", "xor"]), inner, inner),
        st.tuples(st.sampled_from("GFHO"), windows, inner),
        st.tuples(st.sampled_from("USW"), windows, inner, inner),
    ),
    max_leaves=5,
)


def text(tree, unbounded=""):
    """`unbounded` is the window to write where the tree has none."""
    op, *args = tree
    if isinstance(args[0], str):
        return f"({args[0]} {op} {args[1]})"
    if op in "GFHOUSW":
        window, *args = args
        op += "[{},{}]".format(*window) if window else unbounded
    parts = [text(arg, unbounded) for arg in args]
    return f"({op} {parts[0]})" if len(args) == 1 else f"({parts[0]} {op} {parts[1]})"


def brute_force(tree, signals, t, boolean=False):
    """With `boolean`, a comparison is worth +1 or -1."""
    (op, *args), n = tree, len(signals["x"])

    def at(part, s=t):
        return brute_force(part, signals, s, boolean)

    def least(values):
        return min(values, default=math.inf)

    def most(values):
        return max(values, default=-math.inf)

    if isinstance(args[0], str):
        gap = signals[args[0]][t] - args[1]
        if boolean:
            return (
                2 * {">": gap > 0, ">=": gap >= 0, "<": gap < 0, "<=": gap <= 0, "==": gap == 0, "!=": gap != 0}[op] - 1
            )
        return {">": gap, "<": -gap, "=": -abs(gap), "!": abs(gap)}[op[0]]
    if op.endswith(("next", "prev")):
        s = t + (1 if op.endswith("next") else -1)
        return at(args[0], s) if 0 <= s < n else -math.inf if op.startswith("s_") else math.inf
    if op == "not":
        return -at(args[0])
    if op not in "GFHOUSW":
        p, q = map(at, args)
        same = min(max(-p, q), max(p, -q))
        return {"and": min(p, q), "or": max(p, q), "->": max(-p, q), "iff": same, "xor": -same}[op]
    (a, b), p, q = args[0] or (0, n), args[1], args[-1]
    samples = [s for s in range(n) if a <= (s - t if op in "GFUW" else t - s) <= b]
    if op in "GH":
        return least(at(p, s) for s in samples)
    if op in "FO":
        return most(at(p, s) for s in samples)
    value = most(
        min(at(q, s), least(at(p, k) for k in (range(s + 1, t + 1) if op == "S" else range(t, s)))) for s in samples
    )
    return max(value, at(("G", (0, b), p))) if op == "W" else value
