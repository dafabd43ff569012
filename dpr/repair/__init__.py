"""Repair steps. Each follows the protocol `dpr.parts.Repair`; `dpr.baselines` has simpler ones."""

from dpr.repair.guided import GuidedRepair

__all__ = ["GuidedRepair"]
