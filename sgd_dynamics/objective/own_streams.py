"""The random generators that users' objects keep for themselves."""

import pickle
import random

import numpy as np
import torch
from torch.quasirandom import SobolEngine

Stream = torch.Generator | np.random.RandomState | np.random.Generator | random.Random | SobolEngine


def reseed(stream: Stream, seed: int) -> None:
    if isinstance(stream, np.random.Generator):
        stream.bit_generator.state = type(stream.bit_generator)(seed).state
    elif isinstance(stream, torch.Generator):
        stream.manual_seed(seed)
    elif isinstance(stream, SobolEngine):
        vars(stream).update(vars(SobolEngine(stream.dimension, scramble=True, seed=seed)))
    else:
        stream.seed(seed)


def position(stream: Stream) -> bytes | int:
    """It changes with each draw."""
    if isinstance(stream, torch.Generator):
        return stream.get_state().numpy().tobytes()
    return stream.num_generated if isinstance(stream, SobolEngine) else pickle.dumps(stream)
