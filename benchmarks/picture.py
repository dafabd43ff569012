"""Draw the README's picture: python -m benchmarks.picture"""

from matplotlib.figure import Figure

import dpr

if __name__ == "__main__":
    problem, policy = dpr.tasks.load("cruise")
    result, figure = dpr.refine(0, problem, policy), Figure(figsize=(11, 2.9), layout="constrained")
    before, after, run = figure.subplots(1, 3)
    dpr.plot.landscape(problem, policy, "speed", "braking", result.counterexamples[:1], before).set_title("before")
    dpr.plot.landscape(problem, result.policy, "speed", "braking", result.counterexamples[:1], after).set_title("after")
    dpr.plot.signals(problem, result.counterexamples[0], policy, result.policy, ax=run).set_title("the worst start")
    figure.savefig("docs/cruise.png", dpi=90)
