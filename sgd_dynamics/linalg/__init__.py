"""Solvers that know a matrix only by `operator @ block`."""

from sgd_dynamics.linalg.eigen import top_eigenpairs
from sgd_dynamics.linalg.operator import FunctionOperator, fixed_noise, random_signs
from sgd_dynamics.linalg.quadrature import Quadrature, lanczos_quadrature
from sgd_dynamics.linalg.results import Eigenpairs, Estimate
from sgd_dynamics.linalg.sampling import Estimates, sample_mean
from sgd_dynamics.linalg.trace import stochastic_trace

__all__ = [
    "Eigenpairs",
    "Estimate",
    "Estimates",
    "FunctionOperator",
    "Quadrature",
    "fixed_noise",
    "lanczos_quadrature",
    "random_signs",
    "sample_mean",
    "stochastic_trace",
    "top_eigenpairs",
]
