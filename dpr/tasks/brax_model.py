"""Scales a Brax model's masses, friction and so on, along with the constants that MuJoCo derives from them."""

import copy
import math
import operator
from collections.abc import Mapping
from types import ModuleType

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax.base import System as Model

from dpr.errors import InputError
from dpr.types import Array

# A Brax model holds each value twice, in MuJoCo's fields and in its own. Both are scaled on every back end, because an
# environment may read either: the humanoid's observation takes Brax's inertias and gears even under MJX.
FACTORS = {
    "mass": ("body_mass", "body_inertia", "body_subtreemass", "stat.meanmass", "link.inertia.mass", "link.inertia.i"),
    "friction": ("geom_friction", "pair_friction"),
    "gravity": ("opt.gravity", "gravity"),
    "gear": ("actuator_gear", "actuator_acc0", "actuator.gear"),
    "damping": ("dof_damping", "dof.damping"),
}
_FROM_MASS_MATRIX = ("body_invweight0", "dof_invweight0", "tendon_invweight0", "actuator_acc0", "dof_M0")
_LOG_MASS_RANGE = math.log(1e4)  # the mass factor can be from 1e-4 to 1e4
_DEGREE = 64  # over that range, a series of this degree is within 1e-8 of MuJoCo's values

MassSeries = Mapping[str, np.ndarray]
"""For each field that depends on the mass matrix, [..., _DEGREE] coefficients of the log of its relative change."""


def fit_mass_series(model: mujoco.MjModel) -> MassSeries:
    """Fit MuJoCo's derived constants as functions of the mass factor.

    The factor is traced, so MuJoCo cannot compute them during a run. They are not simply proportional to the factor or
    its inverse, since armature is in the mass matrix and does not scale. Their logarithms are smooth in that of the
    factor, so a Chebyshev series reproduces them.
    """
    scratch, data = copy.deepcopy(model), mujoco.MjData(model)

    def constants(factor: float) -> list[np.ndarray]:
        scratch.body_mass, scratch.body_inertia = factor * model.body_mass, factor * model.body_inertia
        mujoco.mj_setConst(scratch, data)
        values = (getattr(scratch, field) for field in _FROM_MASS_MATRIX)
        return [np.log(np.maximum(value, np.finfo(float).tiny)) for value in values]  # a zero stays a zero

    nodes = np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
    inverse = np.linalg.pinv(_chebyshev(np, nodes[:, None]))
    samples = zip(*map(constants, np.exp(_LOG_MASS_RANGE * nodes)), strict=True)
    return {
        field: (np.stack(values, -1) - np.expand_dims(nominal, -1)) @ inverse.T
        for field, nominal, values in zip(_FROM_MASS_MATRIX, constants(1.0), samples, strict=True)
    }


def _chebyshev(xp: ModuleType, x: Array) -> Array:
    """T_n(x) - T_n(0) for n from 1, up to sign. In this form it is exactly 0 at 0, and rounds little nearby."""
    orders = np.arange(1, _DEGREE + 1)
    angles = orders * xp.arcsin(x)
    return xp.where(orders % 2 == 1, xp.sin(angles), xp.sin(angles / 2) ** 2)


def scaled(model: Model, series: MassSeries, factors: Mapping[str, jax.Array]) -> Model:
    """The model as if it had been built with these factors. A value that the environment overrode is scaled too."""
    changes = []
    for name, factor in sorted(factors.items()):
        if jnp.ndim(factor):
            raise InputError(f"'{name}' is one factor on the model's values, not an array")
        changes += [(field, factor) for field in FACTORS[name]]
    if "gear" in factors and (model.mj_model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE.value).any():
        raise InputError("'gear' cannot scale a model with muscles, whose length ranges depend on it; leave it out")
    if "mass" in factors:
        terms = _chebyshev(jnp, jnp.log(factors["mass"]) / _LOG_MASS_RANGE)
        ratios = {field: jnp.exp(jnp.dot(series[field], terms, precision="highest")) for field in series}
        changes += [*ratios.items(), ("dof.invweight", ratios["dof_invweight0"])]
        changes += [("link.invweight", ratios["body_invweight0"][1:, 0])]  # Brax's links leave out the world
        changes += [("stat.meaninertia", jnp.average(ratios["dof_M0"], weights=model.mj_model.dof_M0))]
    for field, factor in changes:
        model = model.tree_replace({field: factor * operator.attrgetter(field)(model)})
    return model
