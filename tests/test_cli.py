import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import dpr
from tests import toys


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Plain `dpr refine`, in a process of its own."""
    folder = tmp_path_factory.mktemp("first")
    done = subprocess.run([sys.executable, "-m", "dpr", "refine"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "runs" / "cruise-1", done.stdout


@pytest.mark.slow
def test_plain_refine_repairs_and_proves_cruise(first_run):
    folder, printed = first_run
    report = json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)
    assert (report["format"], report["status"], report["verdict"]["status"]) == (2, "repaired", "proved")
    assert report["harm"]["box"]["fixed"] > 0 and re.search(r"before +after", printed)
    assert {figure["kind"] for part in report["theory"].values() for figure in part.values()} == {
        "bound",
        "estimate",
        "observation",
    }
    page = (folder / "report.html").read_text()
    assert page.count("data:image/png") == 8 and not re.search(r"(src|href)=\"(?!data:)", page)


@pytest.mark.slow
def test_a_run_replays_and_its_proof_is_checked_again(first_run, command):
    code, printed, _ = command("replay", first_run[0])
    saved, again, now = np.array([line.split()[:3] for line in printed.splitlines()[1:]], float).T
    assert code == 0 and (saved < 0).all() and (now > 0).all()
    np.testing.assert_allclose(again, saved, atol=2e-3)
    code, printed, _ = command("verify", first_run[0])
    assert code == 0 and printed.startswith("proved")


def test_a_stored_run_of_format_1_opens_whole():
    run = dpr.load_run(Path(__file__).parent / "stored" / "format-1")
    problem = dpr.tasks.load("cruise").problem
    assert run.report["status"] == "repaired" and run.cells.volume == 1 and run.counterexamples
    for policy, example in run.counterexamples:
        assert dpr.robustness(problem, policy, example.env, example.key) == pytest.approx(example.robustness, abs=1e-3)
        assert dpr.robustness(problem, run.policy, example.env, example.key) > 0


@pytest.mark.slow
def test_exit_codes_and_folders(command, tmp_path):
    assert command("falsify", "--budget", 30)[0] == 1
    assert command("replay", "runs/cruise-1")[0] == 1
    assert command("falsify", "--budget", 30, "--spec", "always (gap > -99)")[0] == 0
    before = (tmp_path / "runs/cruise-2/report.json").read_bytes()
    for extra in ([], ["--resume"]):
        code, _, error = command("refine", "--out", "runs/cruise-2", *extra)
        assert code == 2 and "never overwritten" in error
    assert (tmp_path / "runs/cruise-2/report.json").read_bytes() == before


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["verify", "--spec", "always (gapp > 0)"], "did you mean 'gap'"),
        (["refine", "--spec", "always (gap > )"], "column 15"),
        (["falsify", "backwards.py:problem"], "low above high"),
        (["falsify", "--policy", dpr.tasks.catalogue.POLICIES / "pendulum.onnx"], "takes 3 numbers.*has 4"),
        (["falsify", "--policy", "none.onnx"], "does not exist"),
        (["falsify", "--policy", "cut.onnx"], "truncated"),
        (["falsify", "--policy", dpr.tasks.catalogue.POLICIES / "cruise.onnx", "--output", "actoin"], "mean 'action'"),
        (["falsify", "--output", "runs"], "folder is --out"),
        (["falsify", "cruse"], "did you mean 'cruise'"),
        (["falsify", "none.py:problem"], "no Python file"),
        (["falsify", "--out", "."], "not empty"),
        (["falsify", "--method", "bays"], "did you mean 'bayes'"),
        (["replay", "."], "no report.json"),
        (["replay", "cut"], "truncated or damaged"),
    ],
)
def test_bad_input_gets_one_line(command, tmp_path, args, message):
    (tmp_path / "backwards.py").write_text("import dpr\nproblem = dpr.Box(mass=(2, 1))")
    (tmp_path / "cut.onnx").write_bytes((dpr.tasks.catalogue.POLICIES / "cruise.onnx").read_bytes()[:500])
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / "report.json").write_text('{"format": 1, "sta')
    code, printed, error = command(*args)
    assert (code, printed) == (2, "") and re.fullmatch(f"error: .*{message}.*\n", error)
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.slow
def test_names_stay_text_in_a_browser(tmp_path):
    name = "<script>document.title='$\\x{$'</script>"
    system = dpr.System(lambda env, key: env[name], lambda x, a, env: x, lambda x: {name: x}, 1.0, 2)
    problem = dpr.Problem(system, dpr.Box(**{name: (-1, 1)}), dpr.stl.always(dpr.stl.signal(name) > 0))
    page = dpr.save_run(dpr.falsify(0, problem, None, 20), tmp_path / "run", task=f"{name}.py") / "report.html"
    assert "<script" not in page.read_text()
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = (
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --dump-dom"
    )
    flags += " --no-sandbox" * (os.geteuid() == 0)
    shown = subprocess.run(
        [browser, *flags.split(), f"--user-data-dir={tmp_path}", page.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | {"LD_PRELOAD": ""},  # the browser has an allocator of its own
    )
    assert "<title>dpr falsify: falsified</title>" in shown.stdout and "<script" not in shown.stdout
    assert f"{name}.py" in html.unescape(shown.stdout)


def test_plots_draw_the_true_values_on_the_given_axes():
    problem, policy = toys.cart()
    found, (first, second) = dpr.falsify(0, problem, policy, 20), Figure().subplots(2)
    assert dpr.plot.landscape(problem, policy, "v", "x", ax=first) is first
    v, x = np.meshgrid(np.linspace(0, 1.5, 64), np.linspace(0, 0.5, 64))
    np.testing.assert_allclose(first.collections[0].get_array(), 1 - toys.cart_peak(policy, x, v), atol=1e-5)
    dpr.plot.signals(problem, found.counterexamples[0], policy, ax=second)
    times, values = second.lines[0].get_data()
    assert values.max() == pytest.approx(1 - found.robustness)
    assert second.patches[0].get_x() == pytest.approx(times[values > 1][0] - 0.05)
