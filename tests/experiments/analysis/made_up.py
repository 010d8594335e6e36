"""Runs with planted curves, in memory or on disk."""

from sgd_dynamics.run import Run
from sgd_dynamics.run.folder import write_header, write_rows
from sgd_dynamics.stability import Setting

GAP = 10


def made_up(sharpness, fisher=None, *, outcome="finished", lr=0.1, batch_size=8, **config):
    """A run of plain SGD on 64 examples, measured every ten steps."""
    setting = Setting(
        64, batch_size, 64 // batch_size, 64, "random-reshuffle", False, "SGD", "plain"
    )
    records = [
        {
            "step": GAP * i,
            "epoch": GAP * i / setting.steps_per_epoch,
            "lr": lr,
            "probe/loss": 1 / (1 + i),
            "hessian/lambda_1": float(value),
            "fisher/trace": float(trace),
            "stability/sharpness": float(value),
            "stability/threshold": 2 / lr,
            "stability/ratio": float(value) * lr / 2,
        }
        for i, (value, trace) in enumerate(zip(sharpness, fisher or sharpness, strict=True))
    ]
    config = {"lr": lr, "batch_size": batch_size, **config}
    return Run(setting, records, config, outcome=outcome)


def saved(run, folder):
    folder.mkdir(parents=True)
    write_header(folder, run, identity=folder.name, resumable=False)
    write_rows(folder, run)
    return folder
