"""A run as TensorBoard shows it: scalars, charts, pictures, hyperparameters and the verdict."""

import re
import textwrap
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from sgd_dynamics.run.history import Record
from sgd_dynamics.run.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIX = ".sgd-dynamics"
SUB_RUN = "dynamics"
OVERVIEW = "overview/sharpness"
_CHARTS = {
    "Stability": {
        "λ₁, λ₂ against 1/η, 1/η + α, threshold": [
            "hessian/lambda_1",
            "hessian/lambda_2",
            "stability/inverse_lr",
            "prop8/threshold",
            "stability/threshold",
        ],
        "Each criterion's ratio (the edge is 1)": [
            "stability/ratio",
            "stability/break_even",
            "stability/batch_sharpness_ratio",
            "prop8/ratio",
        ],
        "Sharpness and batch sharpness": [
            "stability/sharpness",
            "stability/batch_sharpness",
            "stability/threshold",
        ],
        "log₁₀(regularizer's step / GD's)": [
            "prop8/log_ratio_paper",
            "prop8/log_ratio_exact",
        ],
    },
    "Spectra": {
        "Top Hessian eigenvalues": [r"hessian/lambda_\d+"],
        "Top eigenvalues of the gradient covariance": [r"covariance/lambda_\d+"],
        "Traces": [r"(hessian|fisher|empirical_fisher|covariance)/trace"],
    },
}
# Tags are regular expressions, and unanchored they would draw the standard errors too.
LAYOUT = {
    group: {title: ["Multiline", [f"^{tag}$" for tag in tags]] for title, tags in charts.items()}
    for group, charts in _CHARTS.items()
}


class Board:
    """The logger that writes one event file for a run. `rewind` must come first."""

    def __init__(self, log_dir: Path) -> None:
        self._writer = SummaryWriter(str(_own_folder(log_dir)), filename_suffix=SUFFIX)

    def rewind(self, step: int) -> None:
        """Hide what was written from `step` on, as `purge_step` does, but at any time.

        TensorBoard ignores the first such mark in a folder, so a new run needs one at step 0.
        """
        start = SessionLog(status=SessionLog.START)
        self._writer._get_file_writer().add_event(Event(session_log=start), step)

    def add_layout(self) -> None:
        self._writer.add_custom_scalars(LAYOUT)

    def add_hyperparameters(self, run: Run) -> None:
        """The setting, the config and the highest rate. The metrics are the latest record's keys.

        TensorBoard keeps the first that it reads in a folder.
        """
        options = {**dict(_flattened(run.config)), **asdict(run.setting), "lr": run.rates()[1]}
        metrics = {
            key: value
            for key, value in run.records[-1].items()
            if isinstance(value, float) and "/" in key and not key.endswith("_stderr")
        }
        # `add_hparams` would open a second event file and log each metric once more.
        experiment, start, _ = hparams(options, metrics)
        for summary in (experiment, start):
            self._writer._get_file_writer().add_summary(summary, 0)

    def __call__(self, record: Record) -> None:
        for key, value in record.items():
            if isinstance(value, str):
                self.add_text(key, value, record["step"])
            elif isinstance(value, float | int):
                self._writer.add_scalar(key, float(value), record["step"])

    def add_overview(self, run: Run, step: int) -> None:
        """The main chart as a picture, since TensorBoard gives all of a run's curves one colour."""
        if run.series("stability/sharpness")[0] or run.series("hessian/lambda_1")[0]:
            self.add_figure(OVERVIEW, run.plot(["sharpness"], size=(7, 4)), step)

    def add_figure(self, key: str, figure: "Figure", step: int) -> None:
        self._writer.add_figure(key, figure, step)

    def add_text(self, key: str, text: str, step: int) -> None:
        # Indented text is a Markdown code block: it keeps its lines and is never markup.
        self._writer.add_text(key, textwrap.indent(text, "    ", bool), step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _own_folder(log_dir: Path) -> Path:
    """A folder with no one else's events, since a rewind hides every writer's scalars in it."""
    files = list(log_dir.glob("*tfevents*"))
    ours = [file for file in files if file.name.endswith(SUFFIX)]
    if len(ours) < len(files):
        sub_run = _own_folder(log_dir / SUB_RUN)
        sub_run.mkdir(exist_ok=True)
        for file in ours:
            file.replace(sub_run / file.name)
        return _own_folder(sub_run)  # The files that were moved may be of this second.
    # Files are read in the order of their names, which tell time only to the second.
    if any(re.search(rf"\.{int(time.time()):010d}\.", file.name) for file in ours):
        time.sleep(1 - time.time() % 1)
    return log_dir


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value) if isinstance(value, list) else value
