"""Repair steps. Each follows the protocol `dpr.parts.Repair`; `dpr.baselines` has simpler ones."""

from dpr.repair.max_ent import MaxEntRepair

__all__ = ["MaxEntRepair"]
