"""A scheme is a sampler class, from which each replica draws orders of its own."""

from sgd_dynamics.samplers import EpochSampler, Incremental, scheme_of

Scheme = type[EpochSampler]


def uniform_scheme(sampler: Scheme | str, what: str) -> Scheme:
    """The sampler's class, or a refusal that says that `what` assumes a uniform order."""
    scheme = scheme_of(sampler)
    if not scheme.uniform:
        raise ValueError(
            f"{what} assumes a uniformly random order, so it does not apply to {scheme.name}. "
            "compare and measure_drift show what that order does."
        )
    return scheme


def has_known_noise(scheme: Scheme) -> bool:
    """Whether its orders are uniformly random, and repeat or reverse as its class says."""
    return scheme.uniform and scheme.is_described() and not issubclass(scheme, Incremental)


def described_scheme(sampler: Scheme | str, what: str) -> Scheme:
    """As `uniform_scheme`, for theory that must also know how the epochs' orders are related."""
    scheme = uniform_scheme(sampler, what)
    if not has_known_noise(scheme):
        raise ValueError(
            f"{what} is known for the four shuffling schemes and for sampling with replacement, "
            f"not for {scheme.name}. Use measure_drift."
        )
    return scheme
