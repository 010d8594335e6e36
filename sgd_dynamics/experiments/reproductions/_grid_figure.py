"""Sharpness of SGD and GD over a grid, with a panel for each data set and rate."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from sgd_dynamics import plotting
from sgd_dynamics.experiments.analysis.parting import SHARPNESS
from sgd_dynamics.experiments.analysis.seeds import over_seeds
from sgd_dynamics.experiments.reproductions._grid import Cell


def plot_sharpness(
    cells: Mapping[str, list[Cell]],
    draw: Callable[[Axes, Cell, str], None],
    keys: Mapping[str, Mapping[str, Any]],
    path: Path,
) -> None:
    """`draw` adds to a cell's curve, in its colour. `keys` are the labels and styles of that."""
    rates = {name: sorted({cell.lr for cell in group}) for name, group in cells.items()}
    columns = max(map(len, rates.values()))
    fig, axes = plotting.figure(len(cells), columns, panel=(3.7, 2.9), squeeze=False, sharey=True)
    for row, (name, group) in zip(axes, cells.items(), strict=True):
        for ax, lr in zip(row, rates[name], strict=True):
            here = [cell for cell in group if cell.lr == lr]
            steps, mean, _ = over_seeds([here[0].descent], SHARPNESS)
            ax.plot(steps, lr * mean, color=plotting.BLACK, lw=1, label="GD")
            for cell, colour in zip(here, plotting.PALETTE, strict=False):
                steps, mean, deviation = over_seeds(cell.runs, SHARPNESS)
                label = f"b = {cell.batch_size}"
                plotting.band(ax, steps, lr * mean, lr * deviation, color=colour, label=label)
                draw(ax, cell, colour)
            for level in (1, 2):
                ax.axhline(level, color=plotting.GREY, linestyle=":", lw=1)
            ax.set(title=f"{name}, η = {lr}", xlabel="step")
        row[0].set(ylabel="ηλ₁", ylim=(0, 2.45))
    for label, style in keys.items():
        axes[0, 0].plot([], [], color=plotting.GREY, label=label, **style)
    handles, labels = axes[0, 0].get_legend_handles_labels()
    fig.legend(handles, labels, loc="outside lower center", ncols=7, fontsize=9, edgecolor="none")
    plotting.save(fig, path)
