"""Orders in which SGD visits its examples: seeded, resumable and shared between ranks."""

from sgd_dynamics.samplers.base import EpochSampler
from sgd_dynamics.samplers.mixing import BlockShuffle, ShuffleBuffer, Stratified
from sgd_dynamics.samplers.names import SCHEME_NAMES, check_scheme_name, scheme_of
from sgd_dynamics.samplers.schemes import (
    SAMPLERS,
    FlipFlopRandomReshuffle,
    FlipFlopSingleShuffle,
    Incremental,
    RandomReshuffle,
    SingleShuffle,
    WithReplacement,
)

__all__ = [
    "SAMPLERS",
    "SCHEME_NAMES",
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
    "check_scheme_name",
    "scheme_of",
]
