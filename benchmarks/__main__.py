"""Runs sgd_dynamics beside its peers and prints a Markdown table: python -m benchmarks"""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator

import torch
import tyro

from benchmarks import defaults, eigenvalues, scale, sharpness, spectra, timing, traces, tracking
from benchmarks.runs import COURSES, Trained
from benchmarks.timing import Row
from benchmarks.workloads import RECIPES, Sources, workload

AT_A_CHECKPOINT = {
    "hessian": eigenvalues.hessian_rows,
    "traces": traces.rows,
    "hessian-trace": spectra.trace_rows,
    "covariance": eigenvalues.covariance_rows,
    "pyhessian": eigenvalues.equal_accuracy_rows,
    "density": spectra.density_rows,
}
USUAL = ("defaults", "sharpness", "tracking", "hessian", "traces", "hessian-trace")


def measure(sources: Sources, part: str, models: tuple[str, ...]) -> Iterator[Row | str]:
    runs = (Trained(name, sources) for name in models)
    if part == "defaults":
        yield from defaults.lines(runs)
    elif part == "sharpness":
        yield from (row for run in runs for row in sharpness.rows(run))
    elif part == "tracking":
        yield from tracking.lines(sources)
    elif part == "scale":
        yield from scale.rows(sources)
    else:
        for kind in filter(RECIPES.__contains__, models):
            yield from AT_A_CHECKPOINT[part](workload(kind, sources))


def means(rows: list[Row]) -> Iterator[str]:
    """Geometric means of the speed-up over PyHessian, and over the fastest of the other peers."""
    ratios = defaultdict(list)
    for row in rows:
        others = dict(row.others)
        for name in [name for name in others if name.startswith("PyHessian")]:
            ratios[row.work, name].append(others.pop(name) / row.ours)
        if len(others) > 1 and "curvlinops" in others:
            ratios[row.work, "curvlinops"].append(others["curvlinops"] / row.ours)
        if others:
            ratios[row.work, "the fastest other peer"].append(min(others.values()) / row.ours)
    for (work, peer), values in ratios.items():
        mean = statistics.geometric_mean(values)
        yield f"{work}: {mean:.2f}x {peer} (from {min(values):.2f}x to {max(values):.2f}x)"


def main(
    sources: tyro.conf.OmitArgPrefixes[Sources],
    parts: tuple[str, ...] = USUAL,
    models: tuple[str, ...] = tuple(COURSES),
    seconds: float = timing.SECONDS,
) -> None:
    """Further parts are covariance, pyhessian, density and scale.

    Each entrant of a comparison is repeated until it has had `seconds`.
    """
    warnings.simplefilter("ignore")
    timing.SECONDS = seconds
    device = "cpu" if sources.device == "cpu" else torch.cuda.get_device_name(sources.device)
    print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads\n")
    for part in parts:
        rows = []
        for row in measure(sources, part, models):
            print(row, flush=True)
            rows.append(row)
        print("", *means([row for row in rows if isinstance(row, Row)]), "", sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
