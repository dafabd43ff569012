"""The bookkeeping of branch and bound: cells of the unit cube, and which way to cut them."""

from typing import NamedTuple

import numpy as np

NARROWEST = 2.0**-44  # halving stays exact in float64, and far below what float32 conditions can resolve


class Cells(NamedTuple):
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


class Frontier(NamedTuple):
    """Cells that wait to be bounded, with what their ancestors showed about where the error comes from."""

    cells: Cells
    blame: np.ndarray  # [B, D] each coordinate's share of the parent's error
    axis: np.ndarray  # [B] along which the parent was cut; -1 if there is no parent
    looseness: np.ndarray  # [B] the parent's

    @classmethod
    def start(cls, cells: Cells, blame: np.ndarray) -> "Frontier":
        count = len(cells.low)
        return cls(cells, np.tile(blame / max(blame.sum(), 1e-300), (count, 1)), np.full(count, -1), np.zeros(count))

    def take(self, rows: np.ndarray | slice) -> "Frontier":
        return Frontier(self.cells.take(rows), self.blame[rows], self.axis[rows], self.looseness[rows])

    def split(self, looseness: np.ndarray) -> tuple["Frontier", Cells]:
        """Cut each cell along the coordinate most to blame. Also returns the cells that are too small to cut.

        Error grows about as the square of a weighted sum of the widths. So what the last cut gained
        tells that coordinate's share, which the cut then halved.
        """
        was_cut = np.arange(self.blame.shape[1]) == self.axis[:, None]
        share = np.clip(2 * (1 - np.exp(np.minimum(looseness - self.looseness, 0) / 2)), 0.05, 0.9)[:, None]
        believed = (self.blame * was_cut).sum(1, keepdims=True)
        share = np.where(self.axis[:, None] < 0, 0, np.sqrt(share * believed))
        rest = self.blame * ~was_cut
        blame = np.where(was_cut, share / 2, (1 - share) * rest / np.maximum(rest.sum(1, keepdims=True), 1e-300))
        blame *= self.cells.high - self.cells.low > NARROWEST
        can_cut = blame.sum(1) > 0
        blame = blame[can_cut] / blame[can_cut].sum(1, keepdims=True)
        axis = blame.argmax(1) if len(blame) else np.zeros(0, int)
        inherited = (np.concatenate([x, x]) for x in (blame, axis, looseness[can_cut]))
        return Frontier(self.cells.take(can_cut).halves(axis), *inherited), self.cells.take(~can_cut)


def partition(hints: Cells, is_free: np.ndarray) -> Cells:
    """Bisect the cube the way that led to `hints`. Whatever they are, the result covers the cube exactly."""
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
