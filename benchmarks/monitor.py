"""STL robustness at every sample of 256 traces, beside stljax and RTAMT: python -m benchmarks.monitor"""

import time

import jax
import numpy as np

from benchmarks.timing import timed
from dpr import stl

TEXTS = {"response": "G[0,50](x>0 -> F[0,10] y>0)", "until": "x>0 U[0,50] y>0"}


def traces(length):
    return jax.random.normal(jax.random.key(0), (2, 256, length))


def programs(monitor):
    """The value and the gradient of a function of one trace."""
    value = jax.vmap(monitor, 1)
    return {"value": jax.jit(value), "gradient": jax.jit(jax.grad(lambda xy: value(xy).sum()))}


def ours(text):
    formula = stl.parse(text)
    return programs(lambda xy: stl.evaluate(formula, {"x": xy[0], "y": xy[1]}))


def stljax(name, is_recurrent):
    from stljax import formula as f

    always, eventually, until = (
        getattr(f, op + "Recurrent" * is_recurrent) for op in ("Always", "Eventually", "Until")
    )
    x, y = (f.Predicate(label, lambda s, i=i: s[:, i]) > 0.0 for i, label in enumerate("xy"))
    formula = until(x, y, [0, 50]) if name == "until" else always(f.Implies(x, eventually(y, [0, 10])), [0, 50])
    return programs(lambda xy: formula(xy.T))


def rtamt(text, xy):
    import rtamt

    spec = rtamt.StlDiscreteTimeOfflineSpecification()
    for name in "xy":
        spec.declare_var(name, "float")
    spec.spec = text
    spec.parse()
    start = time.perf_counter()
    values = spec.evaluate({"time": list(range(xy.shape[1])), "x": xy[0].tolist(), "y": xy[1].tolist()})
    return np.array(values)[:, 1], time.perf_counter() - start


if __name__ == "__main__":
    xy = traces(1000)
    for name, text in TEXTS.items():
        mine, peers = ours(text), [stljax(name, mode) for mode in (False, True)]
        for kind in mine:
            first, seconds = timed(mine[kind], xy, repeats=21)
            fitting = [
                p[kind] for p in peers if p[kind].lower(xy).compile().memory_analysis().temp_size_in_bytes < 12e9
            ]
            best = min(timed(program, xy, repeats=1)[1] for program in fitting)
            print(
                f"{name:9}{kind:9} dpr {1e3 * seconds:6.2f} ms (compile {first:.2f} s), "
                f"stljax {1e3 * best:8.1f} ms: {best / seconds:.0f}x",
                flush=True,
            )
        values, seconds = rtamt(text, xy[:, 0])
        np.testing.assert_allclose(mine["value"](xy)[0], values, atol=1e-6)
        print(f"{name:9}RTAMT    {1e3 * seconds:.0f} ms for one trace, with the same values")
    for length in (1000, 10_000):
        memory = ours(TEXTS["until"])["gradient"].lower(traces(length)).compile().memory_analysis().temp_size_in_bytes
        print(f"until gradient, {length} samples: {memory / 1e6:.0f} MB")
    for window in (10, 100, 900):
        times = [timed(program, xy) for program in ours(f"x>0 U[0,{window}] y>0").values()]
        print(f"until over {window}: " + "; ".join(f"compile {a:.2f} s, run {1e3 * b:.1f} ms" for a, b in times))
