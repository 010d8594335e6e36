"""One row for each run, as a data frame and as a CSV file that is safe to open in a spreadsheet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sgd_dynamics.experiments.analysis.groups import Group, descent_twin
from sgd_dynamics.experiments.analysis.parting import OBSERVED, find_parting
from sgd_dynamics.experiments.analysis.seeds import plus_minus
from sgd_dynamics.run import Run
from sgd_dynamics.stability import Finding

if TYPE_CHECKING:
    import pandas as pd

_PEAKS = ("hessian/lambda_1", "covariance/lambda_1", "fisher/trace")
_FINALS = {
    "hessian/lambda_1": "sharpness",
    "fisher/trace": "Fisher trace",
    "probe/loss": "loss",
    "train/accuracy": "training accuracy",
    "test/accuracy": "test accuracy",
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def run_table(groups: Sequence[Group], margin: float) -> pd.DataFrame:
    """Each run's options, sizes, events, plateau, and peak and final values."""
    import pandas as pd

    rows = []
    for group in groups:
        descent = descent_twin(group, groups)
        observed = (
            {OBSERVED: find_parting(group.runs, descent.runs, margin=margin)} if descent else {}
        )
        rows += [_row(group, run, observed) for run in group.runs]
    table = pd.DataFrame(rows)
    steps = [name for name in table if name.endswith(("/step", "/after", "/start"))]
    # Whole numbers stay whole beside empty cells.
    table["seed"] = pd.Series([row["seed"] for row in rows], dtype=object)
    return table.astype(dict.fromkeys(steps, "Int64"))


def page_tables(groups: Sequence[Group]) -> dict[str, list[list[Any]]]:
    """For a page: the last values of a sweep's groups, and the options that all runs share."""
    tables = {}
    if len(groups) > 1 and not all(group.twin for group in groups):
        keys = [k for k in _FINALS if any(k in g.runs[0].records[-1] for g in groups)]
        rows: list[list[Any]] = [["", "runs", "finished", *map(_FINALS.get, keys)]]
        for group in groups:
            ends = [run.records[-1] for run in group.runs if run.outcome == "finished"]
            finals = ([end[k] for end in ends if math.isfinite(end.get(k, math.nan))] for k in keys)
            rows.append([group.label, len(group.runs), len(ends), *map(plus_minus, finals)])
        tables["The finished runs at their last step, ± the standard deviation over seeds"] = rows
    first, *others = (run.config for group in groups for run in group.runs)
    shared = [
        [key, value]
        for key, value in first.items()
        if value is not None and all(other.get(key) == value for other in others)
    ]
    return tables | ({"Options": [["option", "value"], *shared]} if shared else {})


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """The mark at the start of the file tells spreadsheets that it is UTF-8."""
    import pandas as pd

    cells = [list(map(_as_text, row)) for row in table.astype(object).to_numpy()]
    safe = pd.DataFrame(cells, columns=list(map(_as_text, table.columns)), dtype=object)
    safe.to_csv(path, index=False, encoding="utf-8-sig")


def _row(group: Group, run: Run, observed: dict[str, Finding]) -> dict[str, Any]:
    summary, setting, last = run.summary(), run.setting, run.records[-1]
    row = {
        "group": group.label,
        "seed": run.config.get("seed"),
        **{f"config/{key}": value for key, value in group.options.items()},
        "outcome": run.outcome,
        "scheme": setting.scheme,
        "n": setting.n,
        "batch_size": setting.batch_size,
        "lr": group.lr,
        "lr_over_batch_size": group.lr_over_batch,
        "steps": last["step"],
    }
    for event, finding in (summary.findings | observed).items():
        row |= {f"{event}/{name}": getattr(finding, name) for name in ("status", "after", "step")}
    for name in ("start", "sharpness", "ratio"):
        row[f"plateau/{name}"] = getattr(summary.plateau, name, None)
    row |= {f"peak/{key}": max(run.series(key)[1]) for key in _PEAKS if run.series(key)[1]}
    row |= {f"final/{key}": last[key] for key in _FINALS if key in last}
    return row | {"folder": str(run.path or "")}


def _as_text(value: Any) -> Any:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
