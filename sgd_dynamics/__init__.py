"""What is SGD doing to your network? Shuffling, curvature and stability for PyTorch.

Names load on first use, so that `sgd-dynamics --help` does not wait for torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_SUBMODULES = ("callbacks", "instruments", "stability", "theory")
_EXPORTS = {
    "samplers": (
        "BlockShuffle",
        "EpochSampler",
        "FlipFlopRandomReshuffle",
        "FlipFlopSingleShuffle",
        "Incremental",
        "RandomReshuffle",
        "ShuffleBuffer",
        "SingleShuffle",
        "Stratified",
        "WithReplacement",
    ),
    "schedules": ("PowerDecay", "PowerLaw"),
    "objective": ("Objective",),
    "linalg": ("Eigenpairs", "Estimate"),
    "curvature": ("EmpiricalFisher", "Fisher", "GradientCovariance", "Hessian"),
    "tracker": ("Tracker", "track"),
    "checkpoints": ("measure_checkpoints",),
    "run": ("load_run",),
    "audit": ("OrderAudit", "audit_order"),
    "experiments.comparison": ("compare",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = [*_SUBMODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
