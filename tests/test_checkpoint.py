"""A run resumes exactly, only as itself, and never at the cost of a user's files."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import dpr
from dpr.workflows.checkpoint import Checkpoints
from tests import toys

STORED = Path(__file__).parent / "stored"
SMALL = toys.QUICK.replace(sample=32)  # as the stored checkpoints were made, from seed 0 and `toys.cart()`
STORED_GAIN = np.float32([[-1.339298, -1.6983362]])
GRID = np.meshgrid(np.linspace(0, 0.5, 99), np.linspace(0, 1.5, 99))


def refine(folder, problem=None, policy=None, seed=0, **settings):
    cart = toys.cart()
    return dpr.refine(seed, problem or cart[0], policy or cart[1], SMALL, samples=200, checkpoint=folder, **settings)


def stored(name, tmp_path):
    return shutil.copytree(STORED / f"checkpoint-1-{name}", tmp_path / name)


def latest(folder):
    return max((path for path in folder.iterdir() if path.name.isdigit()), key=lambda path: int(path.name))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return refine(folder := tmp_path_factory.mktemp("finished")), folder


def test_an_interrupted_run_resumes_exactly(finished, tmp_path, monkeypatch):
    def save_then_stop(self, tree, notes, save=Checkpoints.save):
        save(self, tree, notes)
        if tree.state.round == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        refine(tmp_path)
    resumed, whole = refine(tmp_path), finished[0]
    assert len(whole.history["round"]) > 2
    np.testing.assert_equal(*((run.weights, run.history, repr(run)) for run in (resumed, whole)))


def test_another_run_is_refused_and_told_how_it_differs(finished):
    problem, policy = toys.cart()
    for message, changes in {
        "seed": {"seed": 1},
        r"problem \(the simulator's reward has other code": {
            "problem": problem.replace(system=dataclasses.replace(toys.CART, reward=lambda *_: 1.0))
        },
        r"problem \(the rule's constant 'limit' was 1. and is now 1.25": {"problem": toys.cart(limit=1.25)[0]},
        r"problem \(the condition 'v'": {"problem": toys.cart(speed=1.0)[0]},
        "policy": {"policy": policy.with_params(jax.tree.map(lambda w: 2 * w, policy.params))},
        "configuration": {"entropy": 0.5},
    }.items():
        with pytest.raises(dpr.InputError, match=f"another {message}"):
            refine(finished[1], **changes)


def test_a_constant_inside_a_jitted_step_is_part_of_the_identity():
    def digests(gain):
        table = np.float32([0.1, gain])
        step = jax.jit(lambda s, a, env: toys.CART.step(s, a * jax.numpy.sum(table), env))
        problem, policy = toys.cart()
        problem = problem.replace(system=dataclasses.replace(toys.CART, step=step))
        return dpr.workflows.checkpoint.fingerprints(jax.random.key(0), problem, policy, ())

    assert digests(1.0) == digests(1.0) and digests(1.0)["problem"] != digests(2.0)["problem"]


@pytest.mark.parametrize(("format", "name"), [(2, "state.best.params.gain"), (1, "53"), (1, "71"), (1, "65")])
def test_a_missing_array_is_an_error(format, name, finished, tmp_path):
    folder = stored("finished", tmp_path) if format == 1 else shutil.copytree(finished[1], tmp_path / "run")
    with ocp.PyTreeCheckpointer() as checkpointer:
        arrays = checkpointer.restore(path := latest(folder) / "arrays")
        del arrays[name]
        checkpointer.save(path, arrays, force=True)
    with pytest.raises(dpr.InputError, match="damaged.*missing"):
        refine(folder)


@pytest.mark.parametrize("file", ["notes.txt", "1/weights.pt", "000100/notes/metadata"])
def test_a_folder_of_the_users_is_refused_and_left_alone(file, tmp_path):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text('{"mine": 1}')
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(dpr.InputError, match="neither empty nor a checkpoint"):
        refine(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_finished_checkpoint_of_format_1_gives_the_same_policy(tmp_path):
    (folder := stored("finished", tmp_path)).joinpath(".DS_Store").touch()
    for result in (refine(folder), refine(folder)):
        assert result.status == "repaired" and len(result.counterexamples) > 4 and result.learned is not None
        np.testing.assert_array_equal(result.policy.params["gain"], STORED_GAIN)
        assert result.history["num_rollouts"].tolist() == [2688, 5056, 7424, 11648] and "judged again" in repr(result)


@pytest.mark.slow
def test_a_checkpoint_of_format_1_opens_under_a_budget_that_its_rounds_had_passed(tmp_path):
    result = dpr.refine(0, *toys.cart(), budget=2000, checkpoint=stored("finished", tmp_path))
    assert result.status == "repaired" and result.num_rollouts <= 2000 < result.history["num_rollouts"][3]
    np.testing.assert_array_equal(result.policy.params["gain"], STORED_GAIN)


def test_an_unfinished_checkpoint_of_format_1_goes_on(tmp_path):
    result = refine(folder := stored("unfinished", tmp_path))
    assert repr(refine(folder)) == repr(result)  # from what it has saved since
    assert result.status == "repaired" and toys.cart_peak(result.policy, *GRID).max() <= 1
    assert result.history["num_rollouts"][0] == 2688 and (np.diff(result.history["num_rollouts"]) > 0).all()
    assert (result.iterates[1].params["gain"] != result.original.params["gain"]).all()


def test_a_checkpoint_of_format_1_is_judged_on_the_problem_as_it_is_now(tmp_path):
    result = refine(stored("finished", tmp_path), toys.cart(limit=0.9)[0])
    assert len(result.history["round"]) > 4 and result.history["robustness"][4] < 0
    assert result.status == "repaired" and toys.cart_peak(result.policy, *GRID).max() <= 0.9


def test_a_checkpoint_of_format_1_still_knows_its_seed_and_its_policy(tmp_path):
    folder, policy = stored("finished", tmp_path), toys.cart()[1]
    with pytest.raises(dpr.InputError, match="another seed"):
        refine(folder, seed=1)
    with pytest.raises(dpr.InputError, match="another policy"):
        refine(folder, policy=policy.with_params(policy.params | {"gain": 2 * policy.params["gain"]}))


def test_a_checkpoint_from_another_jax_is_judged_again(finished, tmp_path):
    notes = latest(folder := shutil.copytree(finished[1], tmp_path / "run")) / "notes" / "metadata"
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"versions": {"jax": "0.1"}}))
    result = refine(folder)
    assert result.status == "repaired" and "judged again" in repr(result)
    np.testing.assert_equal(*jax.device_get((result.policy.params, finished[0].policy.params)))
