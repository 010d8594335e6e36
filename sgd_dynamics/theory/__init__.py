"""What theory predicts of shuffled SGD, and the instruments that check it."""

from sgd_dynamics.theory.continuous_time.brownian import EpochedBrownianMotion
from sgd_dynamics.theory.continuous_time.gradient_noise import CovarianceRoot, noise_weights
from sgd_dynamics.theory.continuous_time.overlay import model_paths, sgd_paths
from sgd_dynamics.theory.continuous_time.risks import Quadratic, Risk
from sgd_dynamics.theory.continuous_time.young import YoungEquation
from sgd_dynamics.theory.drift.given_batches import batch_deviation, mean_batch_deviation
from sgd_dynamics.theory.drift.kernel import drift_kernel
from sgd_dynamics.theory.drift.measurement import DriftMeasurement, measure_drift
from sgd_dynamics.theory.drift.prediction import DriftPrediction, predict_drift
from sgd_dynamics.theory.drift.regularizer import erf_weight, weighted_trace
from sgd_dynamics.theory.drift.replacement import replacement_bias, replacement_covariance
from sgd_dynamics.theory.drift.variance import (
    partial_sum_covariance,
    partial_sum_factor,
    stationary_error,
)
from sgd_dynamics.theory.flows.force import NoiseForce, noise_force
from sgd_dynamics.theory.saddles.measurement import EscapeTimes, measure_escape
from sgd_dynamics.theory.saddles.prediction import EscapePrediction, predict_escape
from sgd_dynamics.theory.vector_estimate import Agreement, VectorEstimate, agreement

__all__ = [
    "Agreement",
    "CovarianceRoot",
    "DriftMeasurement",
    "DriftPrediction",
    "EpochedBrownianMotion",
    "EscapePrediction",
    "EscapeTimes",
    "NoiseForce",
    "Quadratic",
    "Risk",
    "VectorEstimate",
    "YoungEquation",
    "agreement",
    "batch_deviation",
    "drift_kernel",
    "erf_weight",
    "mean_batch_deviation",
    "measure_drift",
    "measure_escape",
    "model_paths",
    "noise_force",
    "noise_weights",
    "partial_sum_covariance",
    "partial_sum_factor",
    "predict_drift",
    "predict_escape",
    "replacement_bias",
    "replacement_covariance",
    "sgd_paths",
    "stationary_error",
    "weighted_trace",
]
