"""What to measure. A callback is a function from a `Context` to a dict of values."""

from sgd_dynamics.callbacks.context import Callback, Context
from sgd_dynamics.callbacks.curvature import CovarianceSpectrum, FisherTrace, HessianEigenvalues
from sgd_dynamics.callbacks.detector import BreakEvenDetector
from sgd_dynamics.callbacks.drift import DriftSize, Regularizer, SaddleOverlap
from sgd_dynamics.callbacks.landscape import Distance, Landscape
from sgd_dynamics.callbacks.layers import PerLayer
from sgd_dynamics.callbacks.noise import TIC, GradientTests, NoiseGeometry, SignalToNoise
from sgd_dynamics.callbacks.noise_share import NoiseShare
from sgd_dynamics.callbacks.spectra import (
    BottomEigenvalue,
    Diagonal,
    HessianTrace,
    PyHessianEigenvalues,
    SpectralDensity,
)
from sgd_dynamics.callbacks.step_probe import StepProbe

__all__ = [
    "TIC",
    "BottomEigenvalue",
    "BreakEvenDetector",
    "Callback",
    "Context",
    "CovarianceSpectrum",
    "Diagonal",
    "Distance",
    "DriftSize",
    "FisherTrace",
    "GradientTests",
    "HessianEigenvalues",
    "HessianTrace",
    "Landscape",
    "NoiseGeometry",
    "NoiseShare",
    "PerLayer",
    "PyHessianEigenvalues",
    "Regularizer",
    "SaddleOverlap",
    "SignalToNoise",
    "SpectralDensity",
    "StepProbe",
    "defaults",
]


def defaults() -> list[Callback]:
    """The callbacks that `track` uses unless it is given others."""
    return [
        HessianEigenvalues(k=5),
        FisherTrace(),
        CovarianceSpectrum(k=5),
        BreakEvenDetector(),
        StepProbe(),
    ]
