"""The `dpr` command. Heavy imports wait until a command runs, so that --help answers at once."""

import atexit
import gc
import itertools
import os
import shlex
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import platformdirs

import dpr
from dpr.errors import InputError, InstallError, one_line, warn
from dpr.garbage import seldom_collected

CLEAN, VIOLATED, BAD_INPUT, FAILED, INTERRUPTED = 0, 1, 2, 3, 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(dpr.__version__, prog_name="dpr")
def cli() -> None:
    """Falsify, repair and prove a trained policy.

    TASK is cruise (the default), pendulum, cartpole, mountain_car, inverted_pendulum, hopper, file.py:name, or the
    folder of an earlier run.

    Exit codes: 0 no violation found, 1 violation, 2 bad input, 3 any other failure.
    """


def _shared(command: Callable[..., int]) -> Callable[..., int]:
    for option in (
        click.option(
            "--out", type=click.Path(path_type=Path), metavar="DIR", help="A new folder.  [default: runs/TASK-N]"
        ),
        click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, metavar="N"),
        click.option("--spec", metavar="TEXT", help="A rule in place of the task's own."),
        click.option("--output", metavar="NAME", help="The action among the outputs of --policy, if that is in doubt."),
        click.option("--discrete", is_flag=True, help="The policy's outputs are logits."),
        click.option("--policy", metavar="FILE", help="An ONNX file or Brax checkpoint in place of the task's own."),
        click.argument("task", default="cruise"),
    ):
        command = option(command)
    return command


_timeout = click.option("--timeout", type=click.FloatRange(0, min_open=True), default=60.0, metavar="SECONDS",
                        help="For each attempt at a proof.")  # fmt: skip


@cli.command()
@_shared
@_timeout
@click.option("--prove/--no-prove", default=True, help="Verify the result.")
@click.option("--rounds", type=click.IntRange(1), metavar="N", help="The most rounds to run.")
@click.option("--budget", type=int, metavar="N", help="The most rollouts, but for those that draw the pictures.")
@click.option("--resume", is_flag=True, help="Go on from the last checkpoint in --out.")
def refine(timeout: float, prove: bool, rounds: int | None, budget: int | None, resume: bool, **shared: Any) -> int:
    """Repair the policy, then try to prove the result."""
    from dpr.report.folder import CHECKPOINT

    if resume and shared["out"] is None:
        raise InputError("--resume needs --out, the folder of the run")
    source, out, finish = _begin(**shared, resume=resume)
    settings: dict[str, Any] = {"budget": budget} | ({} if rounds is None else {"rounds": rounds})
    result = dpr.refine(
        shared["seed"],
        source.problem,
        source.policy,
        prove=prove,
        timeout=timeout,
        checkpoint=out / CHECKPOINT,
        **settings,
    )
    return finish(result, not result.status.is_clean)


@cli.command()
@_shared
@click.option(
    "--budget", type=click.IntRange(1), metavar="N", help="The most rollouts.  [default: a few seconds' worth]"
)
@click.option("--method", metavar="NAME", help="Only bayes, lcb, thompson, halton, uniform, corners or cross_entropy.")
def falsify(budget: int | None, method: str | None, **shared: Any) -> int:
    """Search for conditions that break the rule."""
    chosen = None if method is None else dpr.falsification.as_method(method)
    source, _, finish = _begin(**shared)
    found = dpr.falsify(shared["seed"], source.problem, source.policy, budget, method=chosen)
    return finish(found, found.found or bool(found.unconfirmed))


@cli.command()
@_shared
@_timeout
def verify(timeout: float, **shared: Any) -> int:
    """Prove the rule, or break it, or bound the failure rate.

    Given an earlier run's folder, check its policy and its saved cells again.
    """
    source, _, finish = _begin(**shared)
    cells = source.run.cells if source.run else None
    if cells is not None and cells.low.shape[1] != source.problem.box.dim:  # the box has changed, as `find` said
        cells = None
    verdict = dpr.verify(shared["seed"], source.problem, source.policy, timeout, cells=cells)
    return finish(verdict, verdict.status == "falsified" or bool(verdict.unconfirmed))


@cli.command()
@click.argument("folder", metavar="DIR")
def replay(folder: str) -> int:
    """Run a folder's counterexamples again. Exits with 1 if any breaks the folder's policy.onnx."""
    from dpr.report.folder import read_report
    from dpr.report.source import find
    from dpr.workflows import runs

    read_report(Path(folder))
    source = find(os.path.abspath(folder))
    assert source.run is not None
    is_violated, examples = False, source.run.counterexamples + source.run.unconfirmed
    click.echo(f"{'saved':>11} {'replayed':>11} {'policy.onnx':>11}  conditions" if examples else "No counterexamples.")
    for policy, example in examples:
        again, now = (
            runs.Runner(dpr.Evaluator.of(source.problem, p)).replay(p, example)[0].score[0]
            for p in (policy, source.policy)
        )
        is_violated |= bool(now < 0)
        click.echo(f"{example.robustness:11.4g} {runs.shown(again):11.4g} {runs.shown(now):11.4g}  {example.place}")
        if again > 0 and not source.differences:
            warn("that run does not fail when it is replayed alone")
    return VIOLATED if is_violated else CLEAN


def _begin(
    task: str,
    policy: str | None,
    spec: str | None,
    discrete: bool,
    output: str | None,
    seed: int,
    out: Path | None,
    resume: bool = False,
) -> tuple[Any, Path, Callable[[Any, bool], int]]:
    """Check the input. Returns the problem, the folder, and the function that prints and saves a result."""
    from dpr.report.folder import check_unused
    from dpr.report.source import find

    if output is not None and policy is None:
        raise InputError("--output names the action in the file given as --policy; the run's folder is --out")
    source = find(task, policy, spec, discrete, output)
    folder = out or next(path for n in itertools.count(1) if not (path := Path("runs", f"{source.name}-{n}")).exists())
    check_unused(folder, resume)
    if policy is not None and Path(policy).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"the policy '{policy}' is inside '{folder}', where it could be overwritten")
    folder.mkdir(parents=True, exist_ok=out is not None)  # which also claims a default name

    def finish(result: Any, is_violated: bool) -> int:
        click.echo(repr(result))
        command = shlex.join(["dpr", *sys.argv[1:]])
        notes = {"seed": seed, "command": command, "differences": source.differences}
        dpr.save_run(result, folder, task=source.task, spec=source.spec, **notes)
        click.echo(f"Saved in {folder}; open {folder / 'report.html'}")
        return VIOLATED if is_violated else CLEAN

    return source, folder, finish


@seldom_collected()
def main() -> None:
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(platformdirs.user_cache_path("dpr") / "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    warnings.showwarning = lambda message, *_, **__: click.echo(f"warning: {message}", err=True)
    try:
        code = cli(standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = BAD_INPUT
    except click.Abort:
        click.echo("Interrupted.", err=True)
        code = INTERRUPTED
    except InputError as error:
        click.echo(f"error: {error}", err=True)
        code = BAD_INPUT
    except InstallError as error:
        click.echo(f"error: {error}", err=True)
        code = FAILED
    except OSError as error:
        click.echo(f"error: {one_line(error)}", err=True)
        code = FAILED
    except Exception:  # Python's own exit code, 1, would read as a violation
        traceback.print_exc()
        code = FAILED
    atexit.register(gc.freeze)  # or Python spends half a second collecting garbage on its way out
    sys.exit(code)
