"""What a further shuffle buffer would make of an order, from the order's coarse timeline."""

import math

import numpy as np


def buffered_ratio(gram: np.ndarray, cell: float, window: float, buffer: int) -> float:
    """R for windows of `window` examples after a buffer that holds `buffer` cells.

    The order is cut into K cells of `cell` examples each, and `gram` (K, K) holds the inner
    products of their centred mean gradients over tr C. A window's mean gradient is then a known mix
    of the cells', and R − 1 is the window's size times what that mix varies by beyond chance.
    """
    cells = len(gram)
    span = min(max(1, round(window / cell)), cells // 2)
    mixes = _outflow(cells, buffer)[: cells // span * span].reshape(-1, span, cells).mean(1)
    beyond_chance = gram - (np.eye(cells) - 1 / cells) / cell
    excess = float(((mixes @ beyond_chance) * mixes).sum(1).mean())
    return 1 + excess * window / (1 - window / (cells * cell))


def _outflow(cells: int, buffer: int) -> np.ndarray:
    """The expected share (K, K) that each cell leaving the buffer has from each that went in."""
    incoming, held = np.eye(cells), np.where(np.arange(cells) < buffer, 1 / buffer, 0)
    leaving = np.empty((cells, cells))
    for index in range(cells - buffer):
        change = -math.expm1(-1 / buffer) * (incoming[buffer + index] - held)
        leaving[index] = incoming[buffer + index] - buffer * change
        held = held + change
    leaving[cells - buffer :] = held
    return leaving


def enough_buffer(gram: np.ndarray, cell: float, window: float, target: float) -> int | None:
    """The least buffer, in examples, that keeps R within `target`; None if it takes them all."""
    enough = None
    for buffer in np.unique(np.geomspace(1, len(gram) - 1, 40).round().astype(int))[::-1]:
        if buffered_ratio(gram, cell, window, buffer) > target:
            break
        enough = buffer * cell
    if enough is None:
        return None
    unit = 10 ** max(0, math.floor(math.log10(enough)) - 1)
    rounded = math.ceil(enough / unit) * unit
    return rounded if rounded < len(gram) * cell else None
