"""Several devices, several hosts, and runs that are killed."""

import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest


def start(*args, devices=1, **options):
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", "tests.worker", *map(str, args)]
    return subprocess.Popen(
        command,
        cwd=Path(__file__).parent.parent,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process):
    try:
        printed, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return json.loads(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def on_one_device():
    return finish(start("devices"))


@pytest.mark.parametrize(
    "hosts", [pytest.param(1, marks=pytest.mark.exhaustive), pytest.param(2, marks=pytest.mark.slow)]
)
def test_four_devices_agree_with_one(on_one_device, hosts):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    processes = [start("devices", *([port, rank] if hosts > 1 else []), devices=4 // hosts) for rank in range(hosts)]
    for result in map(finish, processes):
        assert result["devices"] == 4 and result["run"][:2] == on_one_device["run"][:2]
        np.testing.assert_allclose(result["run"][2], on_one_device["run"][2], rtol=1e-2)
        np.testing.assert_allclose(result["sweep"], on_one_device["sweep"], rtol=1e-2)


@pytest.mark.parametrize(
    "kills", [pytest.param(2, marks=pytest.mark.slow), pytest.param(20, marks=pytest.mark.exhaustive)]
)
def test_a_run_that_is_killed_again_and_again_ends_bit_for_bit_the_same(kills, tmp_path):
    def latest():
        return max((int(path.name) for path in tmp_path.glob("cut/*") if path.name.isdigit()), default=0)

    expected, rng = finish(start("checkpoint", tmp_path / "whole")), random.Random(0)
    for blow in [signal.SIGKILL] * kills + [signal.SIGINT] * 2:
        with start("checkpoint", tmp_path / "cut") as process:
            before = latest()
            while latest() == before and process.poll() is None:  # let it get as far as saving
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.05))
            process.send_signal(blow)
            assert "Error" not in process.communicate()[1]
        if before == 0:  # and once, the disk fills up
            with start("checkpoint", tmp_path / "cut") as process:
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
                assert "File too large" in process.communicate()[1] and process.returncode and latest()
    assert finish(start("checkpoint", tmp_path / "cut")) == expected
