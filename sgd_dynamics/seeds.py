"""Independent random streams from one seed: each `place`, such as (rank, step), has its own.

Sums of a seed and a counter would give two places the same stream.
"""

import numpy as np
import torch


def numpy_generator(seed: int, *place: int) -> np.random.Generator:
    """The stream of `place`. It uses every bit of `seed`, where torch's CPU generator keeps 32."""
    return np.random.default_rng(_sequence(seed, place))


def derive_seed(seed: int, *place: int) -> int:
    """A 32-bit seed for `place`, which every library accepts."""
    return int(_sequence(seed, place).generate_state(1)[0])


def torch_generator(seed: int, *place: int, device: torch.device | str = "cpu") -> torch.Generator:
    """The stream of `place`, on `device`."""
    return torch.Generator(device).manual_seed(derive_seed(seed, *place))


def _sequence(seed: int, place: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=place)
