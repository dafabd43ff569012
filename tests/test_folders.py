"""A run folder holds what was judged, finds its own task file, and never costs the user a file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import dpr
from tests import toys

TASK = """import dpr
PUSH = 1.0
system = dpr.System(lambda env, key: env["x"], lambda x, u, env: x + PUSH * u, lambda x: {"x": x}, 1.0, 2)
task = dpr.Problem(system, dpr.Box(x=(0, 1)), "always (x <= 3)"), dpr.Policy(lambda w, x: w * x, 1.0)
"""
FALSIFY = ("falsify", "task.py:task", "--budget", 4, "--method", "corners")

pytestmark = [pytest.mark.filterwarnings("always::UserWarning"), pytest.mark.usefixtures("no_pictures")]


@pytest.fixture
def project(command, tmp_path, monkeypatch):
    """A folder with a task file, and with a run in runs/task-1 whose worst counterexample is x = 1."""
    (folder := tmp_path / "проект one").mkdir()
    (folder / "task.py").write_text(TASK)
    monkeypatch.chdir(folder)
    assert command(*FALSIFY)[0] == 1
    monkeypatch.chdir(tmp_path)
    return folder


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def as_format_1(folder, **changes):
    report = json.loads((folder / "report.json").read_text())
    report = {name: value for name, value in report.items() if name not in ("task_file", "files", "unconfirmed")}
    report["problem"] = {name: report["problem"][name] for name in ("spec", "box", "dt", "horizon", "hold")}
    (folder / "report.json").write_text(json.dumps(report | {"format": 1} | changes))
    return report


@pytest.mark.parametrize("format", [1, 2])
def test_a_copied_or_moved_project_uses_its_own_task_file(format, project, command):
    if format == 1:
        as_format_1(project / "runs/task-1")
    edit(shutil.copytree(project, project.with_name("copy")) / "task.py", "PUSH = 1.0", "PUSH = 0.0")
    assert command("replay", "copy/runs/task-1")[0] == 0
    project.rename(project.with_name("moved"))
    assert command("replay", "moved/runs/task-1")[::2] == (1, "")


def test_a_run_that_has_moved_alone_says_which_task_file_it_uses(project, command):
    (project / "runs/task-1").rename("alone")
    code, _, error = command("replay", "alone")
    assert code == 1 and str(project / "task.py") in error
    shutil.rmtree(project)
    code, _, error = command("replay", "alone")
    assert code == 2 and "no longer at" in error and "--policy" in error


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x <= 3", "x <= 9", "the rule was 'always (x <= 3)' and is now 'always (x <= 9)'"),
        ("PUSH = 1.0", "PUSH = 2.0", "the simulator's step has other constants"),
        ("x + PUSH", "x - PUSH", "the simulator's step has other code"),
        ("x=(0, 1)", "x=(0, 2)", "the condition 'x' was [0., 1.] and is now [0., 2.]"),
        ("1.0, 2)", "1.0, 3)", "the horizon was 2 and is now 3"),
        ("1.0, 2)", "1.0, 2, done=lambda x: x > 9)", "the simulator's done has been added"),
    ],
)
def test_replay_says_how_the_problem_has_changed(old, new, message, project, command):
    edit(project / "task.py", old, new)
    (line,) = command("replay", project / "runs/task-1")[2].splitlines()
    assert "another problem" in line and line.endswith(message)


def test_verify_says_so_too_and_keeps_it_in_its_report(project, command):
    edit(project / "task.py", "x <= 3", "x <= 9")
    code, printed, error = command("verify", project / "runs/task-1", "--out", "again")
    assert code == 0 and printed.startswith("proved") and "the rule was" in error
    assert "the rule was" in Path("again/report.html").read_text()


def test_inf_in_a_rule_of_format_1_keeps_its_meaning(project, command):
    report = as_format_1(project / "runs/task-1")
    old = "always[1,inf] (x <= 9)"
    as_format_1(project / "runs/task-1", spec=old, problem=report["problem"] | {"spec": old})
    code, printed, error = command("verify", project / "runs/task-1")
    assert (code, error) == (0, "") and printed.startswith("proved")


def test_a_policy_that_was_replaced_is_named(project):
    dpr.save_policy(dpr.Policy(jnp.multiply, 0.0), project / "runs/task-1/policy.onnx", jnp.zeros(()))
    with pytest.warns(UserWarning, match="policy.onnx' has changed"):
        dpr.load_run(project / "runs/task-1")


@pytest.mark.slow
def test_a_task_in_float64_is_replayed_in_float64(tmp_path):
    task = TASK.replace("x <= 3", "x <= 4").replace("x, 1.0)", "x, 1 + 1e-9)")
    (tmp_path / "task.py").write_text(f"import jax\njax.config.update('jax_enable_x64', True)\n{task}")
    for arguments in (FALSIFY, ("replay", "runs/task-1")):
        done = subprocess.run([sys.executable, "-m", "dpr", *map(str, arguments)], cwd=tmp_path, capture_output=True)
        assert (done.returncode, done.stderr) == (1, b"")


@pytest.fixture(scope="module")
def found():
    return dpr.falsify(0, *toys.cart(), 4, method="corners")


@pytest.mark.parametrize(
    "files",
    [
        ["policy.onnx"],
        ["checkpoint/epoch9.pt"],
        ["checkpoint/9/weights.pt", "report.html"],
        ["checkpoint/dpr-checkpoint", "policy.onnx"],
        [".dpr-draft/policy.onnx", "policy.onnx"],
    ],
    ids=str,
)
def test_a_folder_with_the_users_files_is_refused_and_left_alone(files, found, tmp_path):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("mine")
    with pytest.raises(dpr.InputError, match="is not empty"):
        dpr.save_run(found, tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"] * len(files)


def test_saving_can_be_done_again_after_an_interruption(found, tmp_path, monkeypatch):
    def rename(path, target, rename=Path.rename):
        if path.name == "report.json":
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename)
        dpr.save_run(found, tmp_path)
    assert (tmp_path / "policy.onnx").exists()
    run = dpr.load_run(dpr.save_run(found, tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["policy.onnx", "report.html", "report.json"]
    np.testing.assert_array_equal(run.policy(jnp.ones(2)), found.policy(jnp.ones(2)))
