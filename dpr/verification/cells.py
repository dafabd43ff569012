"""The bookkeeping of branch and bound: cells of the unit cube, and which way to cut them."""

from typing import NamedTuple

import numpy as np

NARROWEST = 2.0**-44  # halving stays exact in float64, and far below what float32 conditions can resolve


class Cells(NamedTuple):
    """B boxes inside the unit cube of D dimensions."""

    low: np.ndarray  # [B, D]
    high: np.ndarray  # [B, D]

    @property
    def volume(self) -> float:
        """Their share of the box. A fixed coordinate is never cut, so it counts as 1."""
        return float((self.high - self.low).prod(1).sum())

    @classmethod
    def whole(cls, dim: int) -> "Cells":
        return cls(np.zeros((1, dim)), np.ones((1, dim)))

    def take(self, rows: np.ndarray | slice) -> "Cells":
        return Cells(self.low[rows], self.high[rows])

    def halves(self, axes: np.ndarray) -> "Cells":
        """All the lower halves, then all the upper ones."""
        is_cut, middle = np.arange(self.low.shape[1]) == axes[:, None], (self.low + self.high) / 2
        low, high = [self.low, np.where(is_cut, middle, self.low)], [np.where(is_cut, middle, self.high), self.high]
        return Cells(np.concatenate(low), np.concatenate(high))

    def split(self, influence: np.ndarray, is_free: np.ndarray) -> tuple["Cells", "Cells"]:
        """Cut each cell in two. Returns the halves, and the cells that are too small to cut.

        `influence` [B, D] estimates how much each coordinate loosens the bound. It measures only linear effects,
        so a side's length counts too, and a very long side is cut whatever its influence.
        """
        widths = self.high - self.low
        can_cut, lengths = (widths > NARROWEST) & is_free, widths / widths.min(1, keepdims=True)
        shares = influence / np.maximum(influence.sum(1, keepdims=True), 1e-300)
        axes = np.where(can_cut, shares * lengths**0.5 + lengths / 256, -1).argmax(1)
        return self.take(can_cut.any(1)).halves(axes[can_cut.any(1)]), self.take(~can_cut.any(1))


def partition(hints: Cells, is_free: np.ndarray) -> Cells:
    """Repeat the cuts that gave `hints`, an earlier proof's cells. The result always covers the cube exactly."""
    pending, leaves = [(Cells.whole(len(is_free)), hints)], []
    while pending:
        cell, inside = pending.pop()
        middle = (cell.low + cell.high) / 2
        is_below = inside.high <= middle
        can_cut = (is_below | (inside.low >= middle)).all(0) & is_free & (cell.high - cell.low > NARROWEST)[0]
        if len(inside.low) and can_cut.any():
            halves, side = cell.halves(can_cut.argmax()[None]), is_below[:, can_cut.argmax()]
            pending += [(halves.take(slice(1)), inside.take(side)), (halves.take(slice(1, 2)), inside.take(~side))]
        else:
            leaves.append(cell)
    return Cells(*map(np.concatenate, zip(*leaves, strict=True)))
