"""`sgd-dynamics audit`: how well an order of examples mixes, with a verdict and a figure."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from sgd_dynamics.experiments.config import Activation, DataConfig, TrainConfig

AUDIT_FILE = "audit.json"


@dataclass(frozen=True, kw_only=True)
class Options(DataConfig):
    """Measure how much noisier an order's gradients are than a uniform shuffle's."""

    setup: str | None = None
    """Your own function, as module:function or file.py:function, that returns (model, loss_fn,
    loader), or a dict of audit_order's arguments. It replaces the data, model and sampler."""
    model: str = TrainConfig.model
    """As for train. It is audited at its initial weights."""
    width: int | None = None
    """As for train."""
    activation: Activation | None = None
    """As for train."""
    loss: Literal["ce", "mse"] = TrainConfig.loss
    """As for train."""
    sampler: str = TrainConfig.sampler
    """The order to audit, named as for train, such as shuffle-buffer-1000-shard-500."""
    batch_size: int = 32
    """Examples in one step."""
    windows: tuple[int, ...] | None = None
    """Numbers of batches to report, besides 1, 2, 4, … up to a quarter of an epoch."""
    batches: int | None = None
    """The most batches to read. Unset: an epoch, or 10,000 of a stream."""
    seed: int = 0
    """Seed of the initial weights and of the order."""
    device: str = TrainConfig.device
    """A torch device, such as cpu or cuda."""
    out: Path | None = None
    """Folder for the numbers and the figure. Unset: a new one under runs/."""


def run(options: Options) -> int:
    from sgd_dynamics import plotting
    from sgd_dynamics.audit import audit_order
    from sgd_dynamics.experiments import distributed

    out = options.out or _free_folder()
    if (out / AUDIT_FILE).exists() or out.is_file():
        raise FileExistsError(f"{out} already holds results. Choose another --out.")
    given = {"windows": options.windows, "batches": options.batches}
    chosen: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    with distributed.process_group(options.device):
        subject = _users(options.setup) if options.setup else _built_in(options)
        audit = audit_order(**subject | chosen)
        if distributed.rank() == 0:
            print(audit)
            plotting.save(audit.plot(), out / "audit")
            derived = {
                "effective_batch_size": asdict(audit.effective_batch_size),
                "correlation_length": asdict(audit.correlation_length),
                "poorly_mixed": audit.poorly_mixed,
            }
            text = json.dumps(asdict(audit) | derived, indent=2)
            (out / AUDIT_FILE).write_text(text + "\n", encoding="utf-8")
            print(f"\nThe numbers and the figure are in {out}")
    return 0


def _free_folder() -> Path:
    number = 1
    while (folder := Path("runs", f"audit-{number}")).exists():
        number += 1
    return folder


def _users(setup: str) -> dict[str, Any]:
    from sgd_dynamics.experiments.models import call_users_function

    found, names = call_users_function("--setup", setup), ("model", "loss_fn", "loader")
    if isinstance(found, tuple) and len(found) == len(names):
        return dict(zip(names, found, strict=True))
    if isinstance(found, dict) and set(names) <= set(found):
        return found
    raise ValueError(
        f"--setup {setup} must return (model, loss_fn, loader), or a dict with those keys."
    )


def _built_in(options: Options) -> dict[str, Any]:
    from torch.utils.data import DataLoader, TensorDataset

    from sgd_dynamics.experiments.assembly import build_loop
    from sgd_dynamics.experiments.data import load_data
    from sgd_dynamics.experiments.distributed import usable_device
    from sgd_dynamics.experiments.models import LOSSES

    config = TrainConfig.of(asdict(options) | {"out": None})
    data = load_data(config, usable_device(options.device))
    loop = build_loop(config, data)
    loader = DataLoader(TensorDataset(*data.train), loop.batch_size, sampler=loop.sampler)
    subject = {"model": loop.model, "loss_fn": LOSSES[config.loss], "loader": loader}
    return subject | {"seed": options.seed, "distributed": False}
