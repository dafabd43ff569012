"""Runs in processes of its own: python -m tests.worker devices [PORT RANK], or checkpoint FOLDER."""

import json
import sys

import jax

import dpr


def summary(result):
    return [result.status, result.num_rollouts, result.policy.params["gain"].tolist()]


def devices(port=None, rank=None):
    if port:
        jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(rank), coordinator_bind_address=f"127.0.0.1:{port}")
    from tests import toys

    config = toys.QUICK.replace(groups=7, group_size=9, sample=101, chunk=203)  # nothing divides by 2 or 4
    result = dpr.refine(1, *toys.cart(), config, samples=500, devices=jax.devices() if jax.device_count() > 1 else None)
    table = dpr.sweep(*toys.cart(), 3, config, samples=500, devices=jax.devices())
    rows = [policy.params["gain"].tolist() for policy in table.policies]
    return {"devices": jax.device_count(), "run": summary(result), "sweep": rows}


def checkpoint(folder):
    from tests import toys

    print("started", flush=True)
    result = dpr.refine(0, *toys.cart(limit=0.55), toys.QUICK, rounds=40, samples=500, checkpoint=folder)
    return [*summary(result), repr(result), repr(result.history)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
